//! Runs every case on every provider, each in a process of its own.
//!
//! So a case may fork, count descriptors or give up privileges, and a crash or a hang is the
//! failure of that case alone.

use crate::process::is_privileged;
use anyhow::{Context, Result, bail, ensure};
use libtest_mimic::{Arguments, Trial};
use nix::unistd::alarm;
use rdma_verbs::{Device, Features, Provider};
use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::net::Ipv4Addr;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Command, ExitCode, Stdio};
use std::sync::RwLock;
use std::{env, fs};

/// The providers under test.
const PROVIDERS: &[Provider] = &[Provider::Rxe, Provider::Siw, Provider::Shm, Provider::Roce];

/// Lists, with commas, the providers whose absence is a failure.
const REQUIRE: &str = "RDMA_VERBS_TEST_REQUIRE";

/// Tells a new process which case to run.
const CHILD: &str = "RDMA_VERBS_TEST_CASE";

/// Names the program that runs the suite's code, where the kernel cannot.
const EMULATOR: &str = "RDMA_VERBS_TEST_EMULATOR";

/// Set where the suite was built with a sanitizer.
const SANITIZER: &str = "RDMA_VERBS_TEST_SANITIZER";

/// After this long a case is killed.
pub(crate) const CASE_SECONDS: u32 = 120;

/// Exists only inside the guest of `cargo xtask guest`.
const GUEST_MARK: &str = "/run/guest/supervise.sh";

/// Shared by ordinary cases, and held exclusively by those that run [alone](Case::alone).
static MACHINE: RwLock<()> = RwLock::new(());

type Body = Box<dyn Fn(&Device) -> Result<()>>;

/// The cases of one test program.
#[derive(Default)]
pub struct Suite(Vec<Case>);

/// One test. It fails by returning an error or by panicking.
pub struct Case {
    name: String,
    body: Body,
    providers: Vec<Provider>,
    on_roce: bool,
    needs: Features,
    in_guest: bool,
    as_root: bool,
    alone: bool,
    own_commands: bool,
    unsanitized: bool,
    leaks: bool,
    is_ignored: bool,
}

impl Case {
    /// Runs it on this provider and no other.
    pub fn only(&mut self, provider: Provider) -> &mut Self {
        self.providers = vec![provider];
        self
    }

    /// Leaves out this provider.
    pub fn except(&mut self, provider: Provider) -> &mut Self {
        self.providers.retain(|other| *other != provider);
        self
    }

    /// Reports it as ignored on a device that lacks one of these features.
    pub fn needs(&mut self, features: Features) -> &mut Self {
        self.needs |= features;
        self
    }

    /// Reports it as ignored outside the guest, because it needs root or the guest's own network.
    pub fn in_guest(&mut self) -> &mut Self {
        self.in_guest = true;
        self
    }

    /// Reports it as ignored without root's power to change users and make namespaces.
    pub fn as_root(&mut self) -> &mut Self {
        self.as_root = true;
        self
    }

    /// Reports it as ignored where libibverbs sends the commands, because it is about how we do.
    pub fn own_commands(&mut self) -> &mut Self {
        self.own_commands = true;
        self
    }

    /// Reports it as ignored under a sanitizer.
    pub fn unsanitized(&mut self) -> &mut Self {
        self.unsanitized = true;
        self
    }

    /// Runs it without LeakSanitizer, because it leaks on purpose.
    pub fn leaks(&mut self) -> &mut Self {
        self.leaks = true;
        self
    }

    /// Runs nothing beside it, because it changes or measures the whole machine.
    pub fn alone(&mut self) -> &mut Self {
        self.alone = true;
        self
    }
}

impl Suite {
    /// Adds a case, reported as `PROVIDER/name`. It gets that provider's first device.
    pub fn case(
        &mut self,
        name: impl Into<String>,
        body: impl Fn(&Device) -> Result<()> + 'static,
    ) -> &mut Case {
        let (name, body) = (name.into(), Box::new(body));
        self.0.push_mut(Case {
            name,
            body,
            providers: PROVIDERS.to_vec(),
            on_roce: false,
            needs: Features::empty(),
            in_guest: false,
            as_root: false,
            alone: false,
            own_commands: false,
            unsanitized: false,
            leaks: false,
            is_ignored: false,
        })
    }

    /// Runs every case so far on this provider and no other.
    pub fn only(&mut self, provider: Provider) {
        self.0.iter_mut().for_each(|case| case.providers = vec![provider]);
    }

    /// Runs the cases so far that suit `shm0` on `roce` too, outside the guest. Others must name it.
    pub fn also_on_roce(&mut self) {
        let suits = |case: &Case| !is_guest() && case.providers.contains(&Provider::Shm);
        self.0.iter_mut().for_each(|case| case.on_roce = suits(case));
    }

    /// Reports every case so far as ignored, because something that they all need is missing.
    pub fn ignore(&mut self) {
        self.0.iter_mut().for_each(|case| case.is_ignored = true);
    }

    /// Runs the cases that the command line selects.
    pub fn run(self) -> ExitCode {
        let outcome = match env::var(CHILD) {
            Ok(name) => self.run_here(&name).map(|()| ExitCode::SUCCESS),
            Err(_) => self.run_children(),
        };
        outcome.unwrap_or_else(|error| {
            eprintln!("error: {error:?}");
            ExitCode::FAILURE
        })
    }

    fn cases_of(&self, provider: Provider) -> impl Iterator<Item = (String, &Case)> {
        let cases = self.0.iter().filter(move |case| case.providers.contains(&provider));
        let cases = cases.filter(move |case| {
            provider != Provider::Roce || case.on_roce || case.providers.len() == 1
        });
        cases.map(move |case| (format!("{provider}/{}", case.name), case))
    }

    fn run_here(&self, wanted: &str) -> Result<()> {
        alarm::set(CASE_SECONDS);
        for &provider in PROVIDERS {
            if let Some((_, case)) = self.cases_of(provider).find(|(name, _)| name == wanted) {
                if provider == Provider::Roce {
                    ask_for_roce(&own_loopback().to_string());
                }
                let device = device_of(provider)?;
                return (case.body)(&device.with_context(|| format!("no {provider} device"))?);
            }
        }
        bail!("no case is named {wanted:?}")
    }

    fn run_children(&self) -> Result<ExitCode> {
        let arguments = Arguments::from_args();
        let required = required_providers()?;
        let (in_guest, is_root) = (is_guest(), is_privileged()?);
        let mut trials = Vec::new();
        for &provider in PROVIDERS {
            let device = device_of(provider)?;
            // A device that does not open is no reason to skip: each case then fails and says why.
            let context = device.as_ref().and_then(|device| device.open().ok());
            let features = context.map_or(Features::all(), |open| open.capabilities().features);
            let absent = device.is_none() && !required.contains(&provider);
            for (name, case) in self.cases_of(provider) {
                let (alone, leaks, show) = (case.alone, case.leaks, arguments.nocapture);
                let trial =
                    Trial::test(name.clone(), move || Ok(run_child(&name, alone, leaks, show)?));
                let unfit = !features.contains(case.needs)
                    || case.is_ignored
                    || (case.unsanitized && is_sanitized())
                    || (case.in_guest && !in_guest)
                    || (case.own_commands && device.as_ref().is_some_and(goes_through_system))
                    || (case.as_root && !is_root);
                trials.push(trial.with_ignored_flag(absent || unfit));
            }
        }
        Ok(libtest_mimic::run(&arguments, trials).exit_code())
    }
}

/// A loopback address that no other process has.
pub fn own_loopback() -> Ipv4Addr {
    Ipv4Addr::from_bits((127 << 24 | 1 << 22) + process::id())
}

/// Another one, for a case's second process.
pub fn second_loopback() -> Ipv4Addr {
    Ipv4Addr::from_bits(own_loopback().to_bits() | 1 << 23)
}

/// Sets the list of `roce` devices. The process must have no other thread yet.
#[allow(unsafe_code)]
pub fn ask_for_roce(places: &str) {
    // SAFETY: a case has a process of its own, and calls this before it starts a thread.
    unsafe { env::set_var("RDMA_VERBS_ROCE", places) };
}

fn device_of(provider: Provider) -> Result<Option<Device>> {
    match Device::list()?.into_iter().find(|device| device.provider() == Some(provider)) {
        None if provider == Provider::Roce => {
            Ok(Some(Device::find(&format!("roce_{}", own_loopback()))?))
        }
        listed => Ok(listed),
    }
}

/// Whether the environment has libibverbs drive this device.
pub fn goes_through_system(device: &Device) -> bool {
    matches!(device.provider(), Some(Provider::Rxe | Provider::Siw))
        && env::var_os("RDMA_VERBS_PROVIDER").is_some_and(|value| value == "system")
}

/// Whether this runs in the guest, where emulation may make everything slow.
pub fn is_guest() -> bool {
    fs::exists(GUEST_MARK).unwrap_or(false)
}

/// Whether a sanitizer shares the process, with memory and system calls of its own.
pub fn is_sanitized() -> bool {
    env::var_os(SANITIZER).is_some()
}

fn required_providers() -> Result<Vec<Provider>> {
    let list = env::var(REQUIRE).unwrap_or_default();
    let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
    let provider = |name| {
        let known = PROVIDERS.iter().copied().find(|provider| provider.to_string() == name);
        known.with_context(|| format!("{REQUIRE} names {name:?}, which is no provider under test"))
    };
    names.map(provider).collect()
}

/// Starts the test program again, by one of its paths.
pub fn this_program(path: impl AsRef<OsStr>) -> Result<Command> {
    let Some(emulator) = env::var_os(EMULATOR) else { return Ok(Command::new(path)) };
    let mut command = Command::new(emulator);
    command.arg(env::current_exe()?);
    Ok(command)
}

fn run_child(name: &str, alone: bool, leaks: bool, show_output: bool) -> Result<()> {
    let _exclusive = alone.then(|| MACHINE.write());
    let _shared = (!alone).then(|| MACHINE.read());

    let mut command = this_program(env::current_exe()?)?;
    command.env(CHILD, name).env_remove("RDMA_VERBS_ROCE").stdin(Stdio::null());
    command.envs(leaks.then_some(("LSAN_OPTIONS", "detect_leaks=0")));
    // A file, unlike a pipe, cannot keep this process waiting for one that the case left behind.
    let mut log: fs::File = tempfile::tempfile()?;
    if !show_output {
        command.stdout(log.try_clone()?).stderr(log.try_clone()?);
    }
    let status = command.status()?;

    let mut output = Vec::new();
    log.rewind()?;
    log.read_to_end(&mut output)?;
    let output = String::from_utf8_lossy(&output);
    ensure!(status.signal() != Some(libc::SIGALRM), "{output}killed after {CASE_SECONDS} s");
    ensure!(status.success(), "{output}{status}");
    Ok(())
}

/// Adds functions as cases named `MODULE/FUNCTION`, each with any calls on its [`Case`].
#[macro_export]
macro_rules! cases {
    ($suite:ident: $($case:ident $(.$option:ident($($value:expr)?))*),* $(,)?) => {$(
        $suite.case($crate::case_name(module_path!(), stringify!($case)), $case)
            $(.$option($($value)?))*;
    )*};
}

/// Like [`cases!`] for functions that are generic over an [`End`](crate::End), once for each level.
#[macro_export]
macro_rules! cases_at_both_levels {
    ($suite:ident: $($case:ident $(.$option:ident($($value:expr)?))*),* $(,)?) => {$(
        let name = $crate::case_name(module_path!(), stringify!($case));
        $suite.case(format!("{name}/raw"), $case::<$crate::Raw>)$(.$option($($value)?))*;
        $suite.case(format!("{name}/safe"), $case::<$crate::Safe>)$(.$option($($value)?))*;
    )*};
}

#[doc(hidden)]
pub fn case_name(module_path: &str, function: &str) -> String {
    let topic = module_path.rsplit_once("::").map_or(module_path, |(_, topic)| topic);
    format!("{topic}/{function}")
}
