//! The `--device` and `--like` that several subcommands take.

use anyhow::{Context, Result, ensure};
use nibble_moe::{Arch, Device, ErrorKind};

#[derive(clap::Args)]
pub(crate) struct DeviceChoice {
    /// Where to compute: auto, cpu, cuda or cuda:N.
    ///
    /// `auto` is the first GPU. For `run`, the CPU steps in if that GPU cannot do the work. The other
    /// subcommands need a GPU.
    #[arg(long, default_value = "auto", value_parser = parse_place)]
    device: Place,
    /// Run the kernels and schedules of another architecture, such as sm_120, on this GPU.
    #[arg(long, value_name = "ARCH")]
    like: Option<Arch>,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Auto,
    Cpu,
    Cuda(usize),
}

fn parse_place(text: &str) -> Result<Place> {
    let numbered = || text.strip_prefix("cuda:")?.parse().ok().map(Place::Cuda);
    match text {
        "auto" => Ok(Place::Auto),
        "cpu" => Ok(Place::Cpu),
        "cuda" => Ok(Place::Cuda(0)),
        _ => numbered().context("expected auto, cpu, cuda or cuda:N, such as cuda:1"),
    }
}

impl DeviceChoice {
    /// For work that only a GPU can do. `if_none` says what follows from having none.
    pub fn gpu(&self, if_none: &'static str) -> Result<Device> {
        ensure!(self.device != Place::Cpu, "`--device cpu` runs no kernels; name a GPU");
        Ok(self.standing_in(self.open().context(if_none)?)?)
    }

    /// Builds on the chosen device. Left to choose, it says why it turns to the CPU.
    pub fn build_on<T>(&self, build: impl Fn(Device) -> nibble_moe::Result<T>) -> Result<T> {
        let may_fall_back = self.device == Place::Auto && self.like.is_none();
        let lacking = [ErrorKind::Device, ErrorKind::Arch, ErrorKind::Compiler];
        match self.open().and_then(|device| build(self.standing_in(device)?)) {
            Err(why) if may_fall_back && lacking.contains(&why.kind()) => {
                tracing::warn!("falling back to the CPU: {why}");
                Ok(build(Device::cpu())?)
            }
            built => Ok(built?),
        }
    }

    fn open(&self) -> nibble_moe::Result<Device> {
        match self.device {
            Place::Auto => Device::cuda(0),
            Place::Cpu => Ok(Device::cpu()),
            Place::Cuda(ordinal) => Device::cuda(ordinal),
        }
    }

    fn standing_in(&self, device: Device) -> nibble_moe::Result<Device> {
        self.like.map_or(Ok(device.clone()), |arch| device.like(arch))
    }
}
