//! Whose doing an end was. The lab runs these on Firecracker too.

use std::fs;

use aenv_client::{Command, Sandbox};
use aenv_harness::{Seed, Server};
use aenv_types::end::Cause;
use rustix::process::{Pid, Signal, kill_process};

use super::memory_limit_file;
use crate::vmm;

const FILL_MEMORY: &str = "echo -1000 > /proc/self/oom_score_adj; \
    mount -o remount,size=1g /dev/shm; fallocate -l 1g /dev/shm/all";
const PANIC: &str = "echo c > /proc/sysrq-trigger";
const RESET_WITHOUT_A_WORD: &str = "echo b > /proc/sysrq-trigger";
const TRIPLE_FAULT: &str = "echo triple > /sys/kernel/reboot/type; echo b > /proc/sysrq-trigger";

#[derive(Clone, Copy, Debug)]
enum Doing {
    Guest(&'static str),
    Signal(Signal),
    LowLimit,
}

async fn assert_ends(server: &Server, sandbox: &Sandbox, doing: Doing, cause: Cause, words: &str) {
    let pid = vmm(server, sandbox).await.pid;
    let unkillable = Command::shell("echo -1000 > /proc/self/oom_score_adj; echo; sleep 3600");
    let mut watcher = sandbox.start(&unkillable).await.unwrap();
    watcher.next().await.unwrap();
    match doing {
        Doing::Guest(script) => drop(sandbox.run(&format!("{script}; sleep 3600")).await),
        Doing::Signal(signal) => {
            kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal).unwrap()
        }
        Doing::LowLimit => {
            let limit = (super::anonymous_mib(pid) + 40) << 20;
            fs::write(memory_limit_file(pid), limit.to_string()).unwrap();
            // So that swap does not save it.
            let _ = fs::write(memory_limit_file(pid).with_file_name("memory.swappiness"), "0");
            drop(sandbox.run("dd if=/dev/zero of=/dev/null bs=160M count=1; sleep 3600").await);
        }
    }
    let said = watcher.wait().await.unwrap_err().to_string();
    assert!(said.contains(&cause.to_string()) && said.contains(words), "{doing:?}: {said}");
}

#[tokio::test]
async fn a_guests_own_end_is_told_from_the_death_of_its_vmm() {
    aenv_harness::needs_vm("it can neither reboot nor power off");
    let server = Server::with(Seed::Tiny, &["--pool-memory=0"]).await;
    for (doing, cause, words) in [
        (Doing::Guest(FILL_MEMORY), Cause::OutOfMemory, "Kernel panic"),
        (Doing::Guest(PANIC), Cause::Crashed, "sysrq triggered crash"),
        (Doing::Guest(TRIPLE_FAULT), Cause::Crashed, ""),
        (Doing::Guest("reboot -f"), Cause::ShutDown, "it rebooted"),
        (Doing::Guest("poweroff -f"), Cause::ShutDown, "it shut down"),
        (Doing::Guest("halt -f"), Cause::ShutDown, "it shut down"),
        (Doing::Signal(Signal::HUP), Cause::PlatformFault, "its VMM died"),
        (Doing::LowLimit, Cause::PlatformFault, "the host killed it for memory"),
    ] {
        assert_ends(&server, &server.sandbox().await, doing, cause, words).await;
    }
}

#[tokio::test]
async fn the_end_of_an_adopted_vmm_has_its_cause_too() {
    aenv_harness::needs_vm("it has no sysrq");
    let mut server = Server::with(Seed::Tiny, &["--pool-memory=0"]).await;
    let ends = [
        (Doing::Guest(PANIC), Cause::Crashed, "sysrq triggered crash"),
        (Doing::Guest(RESET_WITHOUT_A_WORD), Cause::Crashed, ""),
        (Doing::Signal(Signal::KILL), Cause::PlatformFault, "its VMM died"),
    ];
    let mut ids = Vec::new();
    for _ in ends {
        ids.push(server.sandbox().await.id().to_owned());
    }

    server.crash();
    server.restart().await;

    for (id, (doing, cause, words)) in ids.iter().zip(ends) {
        assert_ends(&server, &server.sandbox_named(id).await, doing, cause, words).await;
    }
}
