//! Which layer a module is, whatever weights and schedules it gets later.

use std::{
    cell::RefCell,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use nibble_moe_codegen::Shape;

use crate::device::Device;

thread_local! {
    /// The layers that this thread has built. Those of different threads are in no order that
    /// another rank could share.
    static BUILT: RefCell<Vec<(Shape, Device, Weak<Identity>)>> = RefCell::default();
}

#[derive(Default)]
pub(crate) struct Identity {
    /// The layers of its sizes and device that its thread had built before it, and that no exchange
    /// had met by then. So one that replaces a layer of a running model follows none.
    pub follows: Vec<Weak<Self>>,
    pub has_met_exchange: AtomicBool,
}

impl Identity {
    /// For a layer that has just been built.
    pub(super) fn of_layer(shape: &Shape, device: &Device) -> Arc<Self> {
        let register = |built: &RefCell<Vec<(Shape, Device, Weak<Self>)>>| {
            let mut built = built.borrow_mut();
            built.retain(|(.., it)| {
                it.upgrade().is_some_and(|it| !it.has_met_exchange.load(Relaxed))
            });
            let alike = built.iter().filter(|it| (&it.0, &it.1) == (shape, device));
            let follows = alike.map(|(.., it)| it.clone()).collect();
            let identity = Arc::new(Self { follows, ..Self::default() });
            built.push((shape.clone(), device.clone(), Arc::downgrade(&identity)));
            identity
        };
        // A thread that is exiting has no list any more.
        BUILT.try_with(register).unwrap_or_default()
    }
}
