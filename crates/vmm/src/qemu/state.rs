//! QEMU's saved device state.

use super::command::MACHINE;

/// The magic and version that start a migration stream.
const HEADER: &[u8] = b"QEVM\0\0\0\x03";
const CONFIGURATION_SECTION: u8 = 7;

/// Turns what `xen-save-devices-state` writes into a stream that an incoming migration accepts.
///
/// That command is the only one that saves devices without memory, and it leaves out the section
/// that names the machine. QEMU can be told not to expect it, but then aborts in a later `migrate`.
pub(super) fn as_migration(devices: &[u8]) -> Option<Vec<u8>> {
    let sections = devices.strip_prefix(HEADER)?;
    let length = u32::try_from(MACHINE.len()).ok()?.to_be_bytes();
    Some([HEADER, &[CONFIGURATION_SECTION], &length, MACHINE.as_bytes(), sections].concat())
}
