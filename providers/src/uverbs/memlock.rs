//! Explains a registration that the locked-memory limit may have stopped.

use crate::contract::{Error, ErrorKind};
use rdma_verbs_sys::uverbs::driver_id;
use rustix::process::{Resource, getrlimit};
use std::fs;

/// The bit of `CAP_IPC_LOCK` in a capability set.
const CAP_IPC_LOCK: u64 = 1 << 14;

/// How much a process may pin, and how much it has. A limit of `None` is no limit.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    soft: Option<u64>,
    hard: Option<u64>,
    /// `None` where `/proc` is not mounted.
    pinned: Option<u64>,
    exempt: bool,
    page_size: u64,
}

impl Budget {
    pub(super) fn of_this_process(driver: u32) -> Self {
        let limit = getrlimit(Resource::Memlock);
        let status = fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
        let field = |name| {
            status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next())
        };
        let pinned_kib = field("VmPin:").and_then(|text| text.parse::<u64>().ok());
        let capabilities = field("CapEff:").and_then(|text| u64::from_str_radix(text, 16).ok());
        // The capability counts only in the first user namespace, which maps every id to itself.
        let in_first_namespace = fs::read_to_string("/proc/self/uid_map")
            .map_or(true, |map| map.split_whitespace().eq(["0", "0", "4294967295"]));
        Self {
            soft: limit.current,
            hard: limit.maximum,
            pinned: pinned_kib.map(|kib| kib << 10),
            // On Linux 6.1, siw holds root to the limit too.
            exempt: driver != driver_id::SIW
                && in_first_namespace
                && capabilities.is_some_and(|set| set & CAP_IPC_LOCK != 0),
            page_size: crate::os::page_size() as u64,
        }
    }

    /// Adds the figures and the remedy to `error`, if the limit could be its cause.
    pub(super) fn explain(self, error: Error, start: u64, length: u64) -> Error {
        let Some(soft) = self.soft.filter(|_| !self.exempt) else {
            return error;
        };
        // The kernel counts whole pages, and counts them again for each registration.
        let pages = length.saturating_add(start % self.page_size).div_ceil(self.page_size);
        let asked = pages.saturating_mul(self.page_size);
        let needed = asked.saturating_add(self.pinned.unwrap_or(0));
        let could_be_the_cause = match error.errno() {
            // The kernel's answer when the limit allows nothing at all.
            libc::EPERM => soft == 0,
            _ => needed > soft || self.pinned.is_none(),
        };
        if !could_be_the_cause {
            return error;
        }
        let (advice, remedy) = match self.hard {
            None => ("", "ulimit -l unlimited".into()),
            Some(hard) if needed <= hard => ("", format!("ulimit -l {}", hard >> 10)),
            Some(_) => (
                "; the hard limit comes from `memlock` in /etc/security/limits.conf at login, \
                 `LimitMEMLOCK=` in a systemd service, or `--ulimit memlock=-1` for a container",
                "sudo prlimit --memlock=unlimited --pid $$".into(),
            ),
        };
        let figure =
            |bytes: Option<u64>, or: &str| bytes.map_or(or.into(), |bytes| bytes.to_string());
        let explanation = format!(
            "the locked-memory limit is too low to pin {length} bytes ({asked} in whole pages; \
             pinned already {}, soft limit {soft}, hard limit {}){advice}",
            figure(self.pinned, "unknown"),
            figure(self.hard, "unlimited"),
        );
        error.explain(ErrorKind::Exhausted, explanation).with_remedy(remedy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rdma_verbs_sys::Errno;

    const TIGHT: Budget = Budget {
        soft: Some(65536),
        hard: Some(131072),
        pinned: Some(61440),
        exempt: false,
        page_size: 4096,
    };

    fn message(budget: Budget, errno: Errno, start: u64, length: u64) -> String {
        budget.explain(Error::os("reg_mr", errno), start, length).to_string()
    }

    #[test]
    fn an_exceeded_limit_comes_with_figures_and_the_fitting_remedy() {
        let straddling = message(TIGHT, Errno::NOMEM, 4095, 2);
        let figures = "2 bytes (8192 in whole pages; pinned already 61440, soft limit 65536, hard limit 131072)";
        assert!(straddling.contains(figures) && straddling.contains("ulimit -l"), "{straddling}");
        assert!(message(TIGHT, Errno::NOMEM, 1, u64::MAX).contains("limits.conf"));
        assert!(
            message(Budget { soft: Some(0), ..TIGHT }, Errno::PERM, 0, 1).contains("soft limit 0")
        );
    }

    #[test]
    fn a_limit_that_cannot_be_the_cause_goes_unmentioned() {
        for (budget, errno, length) in [
            (TIGHT, Errno::NOMEM, 4096),
            (TIGHT, Errno::PERM, 1 << 20),
            (Budget { soft: None, ..TIGHT }, Errno::NOMEM, 1 << 20),
            (Budget { exempt: true, ..TIGHT }, Errno::NOMEM, 1 << 20),
        ] {
            assert_eq!(message(budget, errno, 0, length), Error::os("reg_mr", errno).to_string());
        }
    }
}
