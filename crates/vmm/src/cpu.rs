//! The host's processor, as far as a saved guest depends on it.

use std::time::{Duration, Instant};

use aenv_types::HostTraits;

/// The flags of the instructions that a guest may have begun to use. Saved memory holds each one's
/// place in this list, so add only to its end.
const INSTRUCTIONS: &str = "ssse3 sse4_1 sse4_2 sse4a popcnt aes pclmulqdq movbe f16c fma fma4 rdrand \
    rdseed adx bmi1 bmi2 sha_ni gfni vaes vpclmulqdq fsgsbase pcid invpcid smep smap pku la57 hle rtm \
    clflushopt clwb rdpid movdiri movdir64b serialize xsave xsaveopt xsavec xsaves avx avx2 avx_vnni \
    avx512f avx512dq avx512cd avx512bw avx512vl avx512ifma avx512vbmi avx512_vbmi2 avx512_vnni \
    avx512_bitalg avx512_vpopcntdq avx512_bf16 avx512_fp16 amx_tile amx_int8 amx_bf16";

fn cpu_info() -> String {
    std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default()
}

fn field<'a>(info: &'a str, name: &str) -> &'a str {
    let mut fields = info.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map_or("unknown", |(_, value)| value.trim())
}

/// The vendor, family and model.
pub(crate) fn host_model() -> String {
    let info = cpu_info();
    ["vendor_id", "cpu family", "model"].map(|name| field(&info, name)).join("-")
}

/// What a guest depends on if it sees the host's own processor.
pub(crate) fn host_traits() -> HostTraits {
    let info = cpu_info();
    let flags = Vec::from_iter(field(&info, "flags").split(' '));
    let present = INSTRUCTIONS.split_whitespace().enumerate().filter(|(_, it)| flags.contains(it));
    let instructions = present.map(|(place, _)| 1 << place).sum();
    HostTraits { stepping: field(&info, "stepping").parse().ok(), instructions, kernel: None }
}

pub(crate) fn host_kernel() -> Option<[u32; 2]> {
    let uname = rustix::system::uname();
    let mut numbers = uname.release().to_str().ok()?.split(|c: char| !c.is_ascii_digit());
    Some([numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?])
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
