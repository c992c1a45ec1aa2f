//! What a guest on KVM sees of its host, beyond the processor's model.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The default asks nothing of a host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct HostTraits {
    /// Some generations of processors, such as Skylake and Cascade Lake, differ only in this.
    pub stepping: Option<u32>,
    /// A bit for each set of instructions. A cloud or the firmware may hide some that the model has.
    pub instructions: u64,
    /// The major and minor version of the host's kernel, whose KVM cannot load a later one's state.
    pub kernel: Option<[u32; 2]>,
}

impl HostTraits {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn covers(&self, saved: &Self) -> bool {
        saved.stepping.is_none_or(|stepping| self.stepping == Some(stepping))
            && saved.instructions & !self.instructions == 0
            && saved.kernel <= self.kernel
    }
}

impl fmt::Display for HostTraits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(stepping) = self.stepping {
            write!(f, ", stepping {stepping}, instructions {:x}", self.instructions)?;
        }
        self.kernel.map_or(Ok(()), |[major, minor]| write!(f, ", Linux {major}.{minor}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::Platform;

    #[test]
    fn memory_loads_on_the_same_stepping_with_all_its_instructions_and_no_older_kernel() {
        let old = json!({"runtime": "firecracker", "version": "1.16", "cpu": "GenuineIntel-6-85"});
        let on = |stepping: u32, instructions: u64, kernel: [u32; 2]| {
            let mut platform = old.clone();
            platform["host"] =
                json!({"stepping": stepping, "instructions": instructions, "kernel": kernel});
            serde_json::from_value::<Platform>(platform).unwrap()
        };
        let saved = on(7, 0b101, [6, 1]);
        assert!(saved.loads(&saved) && on(7, 0b111, [6, 12]).loads(&saved));
        for other in [on(4, 0b101, [6, 1]), on(7, 0b011, [6, 1]), on(7, 0b101, [5, 15])] {
            assert!(!other.loads(&saved), "{other}");
        }
        let without_traits: Platform = serde_json::from_value(old.clone()).unwrap();
        assert!(saved.loads(&without_traits));
        assert_eq!(json!(without_traits), old);
    }
}
