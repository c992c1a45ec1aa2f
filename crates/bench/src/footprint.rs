//! What a new and a resumed sandbox cost the host, in counts that do not depend on its speed.

use anyhow::Result;

use crate::host;
use crate::measure::COMMAND;
use crate::report::{Samples, percentile};
use crate::rig::{Rig, run};

const FIGURES: [(&str, &str); 3] =
    [("memory that it alone holds", "MiB"), ("minor page faults", ""), ("major page faults", "")];

/// Reports the medians of `count` sandboxes, each looked at just after its first command.
pub async fn measure(rig: &Rig, samples: &mut Samples, count: u32) -> Result<()> {
    // Without a sibling, the pages of the template's memory would count as a sandbox's own.
    let (_sibling, bare_sibling) = (rig.used_sandbox().await?, rig.baseline.used_guest().await?);
    let (mut bare, mut new, mut resumed) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..count {
        let guest = rig.baseline.used_guest().await?;
        bare.push(footprint(guest.pid())?);
        guest.end().await;
        let sandbox = rig.used_sandbox().await?;
        new.push(footprint(rig.pid(&sandbox).await?)?);
        sandbox.pause().await?;
        sandbox.resume().await?;
        run(&sandbox, COMMAND).await?;
        resumed.push(footprint(rig.pid(&sandbox).await?)?);
        sandbox.kill().await?;
    }
    for (at, (name, unit)) in FIGURES.into_iter().enumerate() {
        for (kind, seen) in
            [("bare guest", &bare), ("new sandbox", &new), ("resumed sandbox", &resumed)]
        {
            let median = percentile(seen.iter().map(|figures| figures[at]).collect(), 50);
            samples.figure(&format!("VMM of a {kind}: {name}"), median, unit, None);
        }
    }
    bare_sibling.end().await;
    rig.delete_sandboxes().await
}

/// The values of [`FIGURES`].
fn footprint(pid: u32) -> Result<[f64; 3]> {
    let [minor, major] = host::page_faults(pid)?;
    Ok([host::unshared(pid)?, minor, major])
}
