//! Reads the kernel's console log.

/// How the kernel opens its report of a fault. Mere warnings are not among them.
const FAULTS: &[&str] = &["BUG:", "kernel BUG at", "Oops:", "[#1]", "Kernel panic"];

const EXCERPT_LINES: usize = 60;

/// What a kernel printed during one boot.
pub struct Console(pub String);

impl Console {
    fn first_fault(&self) -> Option<(usize, &str)> {
        let mut lines = self.0.lines().enumerate();
        lines.find(|(_, line)| FAULTS.iter().any(|fault| line.contains(fault)))
    }

    /// Whether the kernel reported an oops, a BUG or a panic.
    pub fn has_fault(&self) -> bool {
        self.first_fault().is_some()
    }

    /// Whether the first fault is the emulator's. The kernel patches its running code by way of a
    /// breakpoint, and QEMU 7.2 can let another CPU run a stale translation that still has it.
    pub fn has_stale_breakpoint(&self) -> bool {
        self.first_fault().is_some_and(|(_, line)| line.contains(" int3: "))
    }

    /// The lines around the first fault, or else the last ones.
    pub fn excerpt(&self) -> String {
        let start = match self.first_fault() {
            Some((index, _)) => index.saturating_sub(10),
            None => self.0.lines().count().saturating_sub(EXCERPT_LINES),
        };
        let lines: Vec<_> = self.0.lines().skip(start).take(EXCERPT_LINES).collect();
        lines.join("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BREAKPOINT: &str = "[    5.1] int3: 0000 [#1] PREEMPT SMP NOPTI\r\n";
    const NULL: &str = "[    4.2] BUG: kernel NULL pointer dereference, address: 0\r\n";

    #[test]
    fn a_warning_is_no_fault() {
        let console = Console("[    1.0] WARNING: CPU: 0 PID: 1 at rxe_pool.c:116\r\n".into());
        assert!(!console.has_fault());
    }

    #[test]
    fn only_a_first_fault_at_a_breakpoint_is_the_emulators() {
        for (log, emulators) in [
            (format!("{BREAKPOINT}{NULL}"), true),
            ("[    5.1] Oops: int3: 0000 [#1] PREEMPT SMP".into(), true),
            (format!("{NULL}{BREAKPOINT}"), false),
            ("[    4.2] general protection fault: 0000 [#1]".into(), false),
        ] {
            let console = Console(log);
            assert!(console.has_fault(), "{}", console.0);
            assert_eq!(console.has_stale_breakpoint(), emulators, "{}", console.0);
        }
    }

    #[test]
    fn the_excerpt_shows_a_fault_that_many_lines_follow() {
        let noise = "noise\n".repeat(500);
        let console = Console(format!("{noise}{NULL}{noise}"));
        assert!(console.excerpt().contains("NULL pointer"));
    }
}
