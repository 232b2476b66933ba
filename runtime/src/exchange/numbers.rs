//! Telling a rank's layers apart in a way that all ranks share.
//!
//! Ranks hold different experts of a layer, so its weights say nothing. They count their layers in
//! the order that they first bring them, whether or not that round is refused. A rank that skips a
//! layer's first round would give its number to the next, so something that was settled earlier must
//! agree too: the layer's name if the host knows one, and else how many of those that were built
//! before it the rank has passed over.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
};

use crate::module::{Identity, Module};

pub(super) struct Numbers {
    /// A weak reference keeps its address from going to another layer.
    known: Vec<(Weak<Identity>, u32)>,
    count: u32,
    /// Whether the layers that were built before one of this rank's may be another rank's.
    has_twins: bool,
}

impl Numbers {
    pub fn new(has_twins: bool) -> Self {
        Self { known: Vec::new(), count: 0, has_twins }
    }

    /// Only the name that it first came with counts.
    pub fn of(&mut self, layer: &Module, name: Option<&str>) -> u32 {
        let identity = &layer.0.identity;
        if let Some(number) = self.find(Arc::as_ptr(identity)) {
            return number;
        }
        identity.has_met_exchange.store(true, Relaxed);
        self.known.retain(|it| it.0.strong_count() > 0);
        self.count = self.count.wrapping_add(1);
        let earlier = if name.is_some() || self.has_twins { &[] } else { &identity.follows[..] };
        let passed_over =
            earlier.iter().filter(|it| it.strong_count() > 0 && self.find(it.as_ptr()).is_none());
        let terms = (self.count, name, passed_over.count());
        let number = BuildHasherDefault::<DefaultHasher>::new().hash_one(terms) as u32;
        self.known.push((Arc::downgrade(identity), number));
        number
    }

    fn find(&self, identity: *const Identity) -> Option<u32> {
        self.known.iter().find(|it| it.0.as_ptr() == identity).map(|it| it.1)
    }
}
