//! The bridge's calls for memory that crosses between processes.

use std::sync::Arc;

use super::boundary::{enter, enter_quietly};
use super::bridge;
use crate::base::error::Result;
use crate::base::units::Address;
use crate::driver::DeviceId;
use crate::ipc;
use crate::process::{self, Owned};

pub(super) fn export_block(address: usize) -> Result<bridge::Export> {
    process::watch_exit_again();
    let ipc::Export { ticket, offset } = enter(|_| process::ipc().export(Address(address)))?;
    Ok(bridge::Export { ticket, offset: offset.0 })
}

pub(super) fn is_ticket(handle: &[u8]) -> bool {
    ipc::is_ticket(handle)
}

pub(super) fn import_block(device: i16, ticket: &[u8]) -> Result<Box<Import>> {
    process::watch_exit_again();
    let import = enter(|_| process::ipc().import(DeviceId::from_index(device), ticket))?;
    Ok(Box::new(Import { start: import.start(), import: Owned::new(import) }))
}

pub(super) fn is_imported(address: usize) -> bool {
    process::ipc().is_imported(Address(address))
}

pub(super) fn open_remote_blocks(tickets: &[&str], devices: &[i16]) -> Result<Box<RemoteBlocks>> {
    let devices = devices.iter().copied().map(DeviceId::from_index);
    let tickets: Vec<_> = tickets.iter().map(|ticket| ticket.as_bytes()).zip(devices).collect();
    enter(|_| process::ipc().open(&tickets))
        .map(|blocks| Box::new(RemoteBlocks(Owned::new(blocks))))
}

pub(super) struct RemoteBlocks(Owned<Arc<ipc::RemoteBlocks>>);

impl RemoteBlocks {
    pub(super) fn starts(&self) -> Result<Vec<usize>> {
        enter(|_| Ok(self.0.get()?.starts().map(|start| start.0).collect()))
    }

    pub(super) fn verify(&self) -> Result<()> {
        enter(|_| self.0.get()?.verify())
    }
}

pub(super) struct Import {
    start: Address,
    import: Owned<ipc::Import>,
}

impl Import {
    pub(super) fn start(&self) -> usize {
        self.start.0
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        enter_quietly(|_| self.import.take().map(|import| process::ipc().close(import)));
    }
}
