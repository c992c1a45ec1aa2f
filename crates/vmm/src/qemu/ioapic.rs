//! Repairs the interrupt controllers in a state that QEMU saved on KVM.
//!
//! `microvm` has its I/O APICs in QEMU and its local APICs in KVM. When a guest ends an interrupt,
//! KVM tells QEMU only as the vCPU next runs, and no saved state holds that message. A guest
//! stopped in between would resume with the pin waiting for ever, and its disk or network dead.

use std::ops::Range;

/// A whole section starts with this and its number, and ends with [`FOOTER`] and that number.
const SECTION: u8 = 4;
const FOOTER: u8 = 0x7e;
const NAME: &[u8] = b"\x06ioapic";
/// From the section's start: its number, name, instance and version, and then the controller's
/// id, selected register, eight unused bytes and asserted pins.
const TABLE_AT: usize = 1 + 4 + NAME.len() + 4 + 4 + 1 + 1 + 8 + 4;
const TABLE_BYTES: usize = 24 * 8;
/// "Remote IRR": the pin delivers nothing until its last interrupt has been ended.
const AWAITS_END: u64 = 1 << 14;

/// Lets every pin deliver again.
///
/// A device that still wants attention raises its pin anew as it loads. If the guest had not
/// yet ended the last interrupt it gets one more, which finds nothing to do.
pub(super) fn release_pins(state: &mut [u8]) {
    for table in tables(state) {
        for entry in state[table].as_chunks_mut().0 {
            *entry = (u64::from_be_bytes(*entry) & !AWAITS_END).to_be_bytes();
        }
    }
}

/// Sections do not say their lengths, so these are known by both of their ends.
fn tables(state: &[u8]) -> Vec<Range<usize>> {
    let sections = state.windows(TABLE_AT + TABLE_BYTES + 5).enumerate().filter(|(_, section)| {
        let footer = &section[TABLE_AT + TABLE_BYTES..];
        section[0] == SECTION
            && section[5..].starts_with(NAME)
            && footer[0] == FOOTER
            && footer[1..] == section[1..5]
    });
    sections.map(|(at, _)| at + TABLE_AT..at + TABLE_AT + TABLE_BYTES).collect()
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    /// Of a machine that has not run, in which every pin is masked.
    fn saved_by_qemu() -> Vec<u8> {
        let dir = tempfile::tempdir().unwrap();
        let mut qemu = Command::new("qemu-system-x86_64")
            .args("-machine microvm -accel tcg -nodefaults -display none -S -qmp stdio".split(' '))
            .current_dir(&dir)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let calls = br#"{"execute": "qmp_capabilities"}
            {"execute": "xen-save-devices-state", "arguments": {"filename": "state", "live": false}}
            {"execute": "quit"}"#;
        let mut input = qemu.stdin.take().unwrap();
        input.write_all(calls).unwrap();
        assert!(qemu.wait().unwrap().success());
        std::fs::read(dir.path().join("state")).unwrap()
    }

    #[test]
    fn the_pins_of_both_controllers_are_released_and_nothing_else_changes() {
        let saved = saved_by_qemu();
        let found = tables(&saved);
        assert_eq!(found.len(), 2);
        let mut state = saved.clone();
        for table in found {
            assert_eq!(saved[table.clone()], 0x1_0000_u64.to_be_bytes().repeat(24));
            state[table].copy_from_slice(&0x1_4000_u64.to_be_bytes().repeat(24));
        }

        release_pins(&mut state);

        assert!(state == saved);
    }

    #[test]
    fn a_section_that_is_cut_short_or_misnumbered_is_left_alone() {
        let saved = saved_by_qemu();
        let table = tables(&saved).remove(0);
        let section = &saved[table.start - TABLE_AT..table.end + 5];
        assert_eq!(tables(section).len(), 1);

        for length in 0..section.len() {
            assert!(tables(&section[..length]).is_empty());
        }
        for at in (0..5 + NAME.len()).chain(section.len() - 5..section.len()) {
            let mut changed = section.to_vec();
            changed[at] ^= 1;
            assert!(tables(&changed).is_empty());
        }
    }
}
