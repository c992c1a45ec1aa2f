//! The host's processor, as far as a saved guest depends on it.

use std::time::{Duration, Instant};

/// The vendor, family and model, which decide the features that a guest has seen.
pub(crate) fn host_model() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let field = |name: &str| {
        let mut fields = info.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map_or("unknown", |(_, value)| value.trim())
    };
    format!("{}-{}-{}", field("vendor_id"), field("cpu family"), field("model"))
}

/// Names the CPU of guests that see a template. It includes the vendor, which no template hides.
pub(crate) fn templated(template: &str) -> String {
    let model = host_model();
    format!("{} as {template}", model.split_once('-').map_or(&*model, |(vendor, _)| vendor))
}

/// The rate of the host's time stamp counter, which an emulated guest reads as its own.
pub(crate) fn counter_khz() -> u128 {
    let (start, first) = counter_reading();
    std::thread::sleep(Duration::from_millis(50));
    let (end, last) = counter_reading();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
}

/// The clock and the counter of one instant: the tightest of several tries, as any one of them
/// can be preempted.
fn counter_reading() -> (Instant, u64) {
    let tries = (0..16).map(|_| {
        let before = Instant::now();
        // SAFETY: every x86-64 processor has this instruction, and it touches no memory.
        let count = unsafe { std::arch::x86_64::_rdtsc() };
        (before.elapsed(), before, count)
    });
    let (_, instant, count) = tries.min().expect("there are sixteen tries");
    (instant, count)
}
