//! Global memory, and launches on it.

use std::{fs, path::Path, process::Command};

use nibble_moe_codegen::{Kernel, Launch};

/// A NaN in every float type, and out of range as an index.
pub const POISON: u8 = 0xFF;

/// A multiple of every host's page size.
const PAGE: usize = 1 << 16;
const FIRST_ADDRESS: u64 = 1 << 44;
/// Between buffers. It is further than a 32-bit index reaches, and none of it is mapped.
const SPACING: u64 = 1 << 38;
const SETTLED_OFFSET: u64 = SPACING / 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// Whole pages: poison, and then the contents, which end as near the last byte as they may.
#[derive(Clone)]
struct Buffer {
    pages: Vec<u8>,
    /// The pages before the latest group of kernels, which is all that the next may rely on until it waits.
    settled: Vec<u8>,
    start: usize,
    bytes: usize,
    access: Access,
}

#[derive(Clone, Default)]
pub struct Memory {
    buffers: Vec<Buffer>,
}

impl Memory {
    /// The address of a new buffer, which the host's latest kernel is taken to have written.
    pub fn add(&mut self, contents: &[u8], alignment: usize, access: Access) -> u64 {
        let bytes = contents.len();
        let settled = vec![POISON; (bytes + 1).next_multiple_of(PAGE)];
        let start = (settled.len() - bytes) / alignment * alignment;
        let mut pages = settled.clone();
        pages[start..][..bytes].copy_from_slice(contents);
        self.buffers.push(Buffer { pages, settled, start, bytes, access });
        first_page(self.buffers.len() - 1) + start as u64
    }

    /// The contents of the buffer at an address.
    pub fn read(&self, address: u64) -> &[u8] {
        let buffer = &self.buffers[((address - FIRST_ADDRESS) / SPACING) as usize];
        &buffer.pages[buffer.start..][..buffer.bytes]
    }

    /// The same, for the host to change between launches.
    pub fn write(&mut self, address: u64) -> &mut [u8] {
        let buffer = &mut self.buffers[((address - FIRST_ADDRESS) / SPACING) as usize];
        &mut buffer.pages[buffer.start..][..buffer.bytes]
    }

    /// Makes every buffer so far complete and read-only.
    pub fn freeze(&mut self) {
        for buffer in &mut self.buffers {
            buffer.settled.clone_from(&buffer.pages);
            buffer.access = Access::Read;
        }
    }

    /// Runs a launch as `model/main.cpp` describes.
    pub fn launch(
        &mut self,
        program: &Path,
        kernel: &Kernel,
        launch: &Launch,
        seed: u64,
    ) -> Result<(), String> {
        self.launch_with(program, kernel, launch.blocks, launch.arguments.as_bytes(), seed)
    }

    /// The same, with any parameter.
    pub fn launch_with(
        &mut self,
        program: &Path,
        kernel: &Kernel,
        blocks: u32,
        parameter: &[u8],
        seed: u64,
    ) -> Result<(), String> {
        let folder = tempfile::tempdir().unwrap();
        let save = |name: String, bytes: &[u8]| {
            fs::write(folder.path().join(&name), bytes).unwrap();
            name
        };
        let mut command = Command::new(program);
        command.current_dir(&folder).arg(seed.to_string());
        command.args([blocks, kernel.threads, kernel.shared_bytes].map(|n| n.to_string()));
        // All that one beside another touches is settled, which running its group backwards shows.
        let starts_early = kernel.waits && !kernel.runs_beside;
        command.arg(if starts_early { SETTLED_OFFSET } else { 0 }.to_string());
        command.arg(save("parameter".into(), parameter));
        for (index, buffer) in self.buffers.iter_mut().enumerate() {
            let address = first_page(index);
            let mode = if buffer.access == Access::Write { "w" } else { "r" };
            command.args([&save(index.to_string(), &buffer.pages), &address.to_string(), mode]);
            command.arg(save(format!("{index}.settled"), &buffer.settled));
            command.args([&(address + SETTLED_OFFSET).to_string(), "r"]);
            if !kernel.runs_beside {
                buffer.settled.clone_from(&buffer.pages);
            }
        }

        let output = command.output().unwrap();
        if !output.status.success() {
            let problem = String::from_utf8_lossy(&output.stderr);
            return Err(format!("{}: {problem}; {}", kernel.name, output.status));
        }
        for (index, buffer) in self.buffers.iter_mut().enumerate() {
            buffer.pages = fs::read(folder.path().join(index.to_string())).unwrap();
            let (before, rest) = buffer.pages.split_at(buffer.start);
            if before.iter().chain(&rest[buffer.bytes..]).any(|&byte| byte != POISON) {
                return Err(format!("{}: wrote beside buffer {index}", kernel.name));
            }
        }
        Ok(())
    }
}

fn first_page(index: usize) -> u64 {
    FIRST_ADDRESS + index as u64 * SPACING
}
