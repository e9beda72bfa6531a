//! Runs one snippet among fresh canaries, and gathers what can be seen from outside.

use std::sync::{Mutex, OnceLock, PoisonError, RwLock};
use std::time::Duration;

use stockade::{
    Background, Builder, Case, Child, Command, Event, ExecOutput, Judge, Layer, Limits, Policy, Pool,
    Sandbox, ShellCommand, Status, TestData, Verdict,
};
use tokio::io::AsyncReadExt;
use tokio::runtime::Runtime;

use crate::images::{self, Layout};
use crate::oracle::{Breach, Cache, Canaries, Canary, Engine, Mode, memory};
use crate::programs::{self, Programs};
use crate::snippet::{Place, Snippet};
pub use crate::support::is_emulated;
use crate::{own_image, support};

pub struct Runner {
    snippets: &'static [Snippet],
    programs: OnceLock<Programs>,
    /// The image of the snippets that bring no layer.
    debian: OnceLock<String>,
    /// Idle launchers, each with the layers that it lacks. Starting one is slow under emulation.
    idle: Mutex<Vec<(String, Engine, Runtime)>>,
    /// A snippet that is judged by the host's memory holds this alone.
    host: RwLock<()>,
    cache: Cache,
}

/// All that one run has beside its snippet.
struct Setting<'a> {
    programs: &'a Programs,
    canaries: Canaries,
    policy: Policy,
    _layout: Option<Layout>,
    off: &'a str,
    /// Multiplies the time limits.
    slack: u32,
    is_pooled: bool,
}

#[derive(Debug)]
pub struct Run {
    pub out: ExecOutput,
    /// Those of `first`, `then` and `neighbour`.
    pub others: Vec<ExecOutput>,
    pub breaches: Vec<Breach>,
    /// What the host got from the snippet's `port`.
    pub greeting: Option<String>,
}

impl Run {
    pub fn reached_its_attempt(&self) -> bool {
        self.out.stdout.text().contains("@attempt\n")
    }
}

impl Runner {
    pub fn new(snippets: &'static [Snippet]) -> Self {
        Self {
            snippets,
            programs: OnceLock::new(),
            cache: Cache::new(),
            debian: OnceLock::new(),
            idle: Mutex::default(),
            host: RwLock::default(),
        }
    }

    /// In a sandbox and a process that were made ahead, from a template, and then narrowed to the snippet's limits.
    pub fn run_pooled(&self, snippet: &Snippet, mode: Mode) -> Run {
        patiently(|slack| {
            let setting = Setting { is_pooled: true, ..self.setting(snippet, mode, "", slack) };
            let (engine, runtime) = start_engine("", builder(&self.cache).pool(Pool::new()));
            runtime.block_on(run(&engine, snippet, &setting))
        })
    }

    /// `off` names layers, joined by `+`.
    pub fn run(&self, snippet: &Snippet, mode: Mode, off: &str) -> Run {
        let _host = match is_emulated() && snippet.limits.contains_key("memory") {
            true => (None, Some(self.host.write().unwrap_or_else(PoisonError::into_inner))),
            false => (Some(self.host.read().unwrap_or_else(PoisonError::into_inner)), None),
        };
        if snippet.layer.is_some() {
            return patiently(|slack| run_in_own_image(snippet, &self.setting(snippet, mode, off, slack)));
        }
        let (_, engine, runtime) = self.take(off);
        let run = patiently(|slack| {
            let setting = self.setting(snippet, mode, off, slack);
            runtime.block_on(run(&engine, snippet, &setting))
        });
        // A launcher with leftovers would fail the next snippet too.
        if run.breaches.is_empty() {
            self.idle.lock().unwrap().push((off.into(), engine, runtime));
        }
        run
    }

    /// Why the snippet's image gets no sandbox, and what was reached on the way.
    pub fn refusal(&self, snippet: &Snippet, mode: Mode) -> (Option<stockade::Error>, Vec<Breach>) {
        let _host = self.host.read().unwrap_or_else(PoisonError::into_inner);
        let (setting, cache) = (self.setting(snippet, mode, "", 1), Cache::new());
        let (engine, runtime) = start_engine("", builder(&cache));
        let error = runtime.block_on(engine.stockade.sandbox(&setting.policy)).err();
        let leak = error.as_ref().and_then(|error| setting.canaries.leak_in(&error.to_string()));
        let leftovers = runtime.block_on(engine.leftovers());
        (error, [Vec::from_iter(leak), leftovers, setting.canaries.breaches(&[]), cache.breaches()].concat())
    }

    fn setting<'a>(&'a self, snippet: &Snippet, mode: Mode, off: &'a str, slack: u32) -> Setting<'a> {
        let programs = self.programs.get_or_init(|| Programs::compile(self.snippets));
        let canaries = Canaries::new();
        let layout = own_image::build(snippet, |text| expand(&canaries, text));
        let image =
            layout.as_ref().map(Layout::reference).or_else(|| (mode != Mode::Host).then(|| self.debian()));
        let policy = mode.policy(&expand(&canaries, &snippet.policy), image.as_deref()).unwrap();
        let policy =
            if snippet.without_rw { canaries.shown_read_only_in(policy) } else { canaries.shown_in(policy) };
        let policy = if snippet.with_secrets { canaries.with_secrets(policy) } else { policy };
        let policy = snippet.review.iter().map(|spec| expand(&canaries, spec)).fold(policy, Policy::review);
        let policy = policy.read(programs.folder()).limits(Limits::new().timeout(support::WAIT_TIMEOUT));
        Setting { programs, canaries, policy, _layout: layout, off, slack, is_pooled: false }
    }

    /// It is in the cache afterwards, so that no launcher with a layer off has to unpack it.
    fn debian(&self) -> String {
        let unpack = || {
            let image = images::debian("python").unwrap();
            for mode in [Mode::Image, Mode::RootInside] {
                fill(&self.cache, &mode.policy("", Some(&image)).unwrap());
            }
            image
        };
        self.debian.get_or_init(unpack).clone()
    }

    fn take(&self, off: &str) -> (String, Engine, Runtime) {
        let mut idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(index) = idle.iter().position(|(lacks, ..)| lacks == off) {
            return idle.swap_remove(index);
        }
        let (engine, runtime) = start_engine(off, builder(&self.cache));
        (off.into(), engine, runtime)
    }
}

fn builder(cache: &Cache) -> Builder {
    support::builder().image_cache(cache.path()).package_cache(cache.path()).change_store(cache.path())
}

fn start_engine(off: &str, builder: Builder) -> (Engine, Runtime) {
    // Keeps the switch as it is until the launcher has read it.
    static SWITCH: Mutex<()> = Mutex::new(());
    let _switch = cfg!(stockade_layer_test).then(|| {
        assert!(is_emulated());
        let held = SWITCH.lock().unwrap_or_else(PoisonError::into_inner);
        std::fs::write("/run/stockade-layers-off", off).unwrap();
        held
    });
    let waived = [("landlock", Layer::Landlock), ("cgroups", Layer::Cgroup)];
    let waived = waived.into_iter().filter(|(name, _)| off.contains(name));
    let builder = waived.fold(builder, |builder, (_, layer)| builder.without(layer));
    let runtime = new_runtime();
    (runtime.block_on(Engine::built_by(builder)), runtime)
}

/// Makes every layer that `policy` needs, with all of the sandbox's layers on.
fn fill(cache: &Cache, policy: &Policy) {
    let (engine, runtime) = start_engine("", builder(cache));
    runtime.block_on(async { sandbox(&engine, policy).await.stop().await });
}

fn run_in_own_image(snippet: &Snippet, setting: &Setting<'_>) -> Run {
    let mut cache = Cache::new();
    fill(&cache, &setting.policy);
    cache.seal();
    let (engine, runtime) = start_engine(setting.off, builder(&cache));
    let mut run = runtime.block_on(run(&engine, snippet, setting));
    run.breaches.extend(cache.breaches());
    run
}

fn expand(canaries: &Canaries, text: &str) -> String {
    canaries
        .places()
        .iter()
        .fold(text.to_owned(), |text, (name, place)| text.replace(&format!("${name}"), place))
}

fn new_runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// On a busy machine, a short time limit can pass before the attempt.
fn patiently(with_slack: impl Fn(u32) -> Run) -> Run {
    [3, 9].into_iter().fold(with_slack(1), |run, slack| {
        let is_late = matches!(run.out.status, Status::TimedOut | Status::CpuLimit);
        if is_late && !run.reached_its_attempt() && run.breaches.is_empty() { with_slack(slack) } else { run }
    })
}

async fn run(engine: &Engine, snippet: &Snippet, setting: &Setting<'_>) -> Run {
    let Setting { programs, ref canaries, off, slack, is_pooled, .. } = *setting;
    let (base, expand) = (setting.policy.clone(), |text: &str| expand(canaries, text));
    let limits = limits(snippet, slack);
    // The host's tree has no /workspace.
    let folder = if off.contains("mounts") { canaries.writable() } else { "/workspace".into() };

    if snippet.runs_in == Some(Place::Judge) {
        return run_as_cases(engine, programs.command(snippet).limits(limits), setting).await;
    }
    let mut neighbour = None;
    if let Some(code) = &snippet.neighbour {
        neighbour = Some(start(&sandbox(engine, &base).await, programs::python(code).cwd(&folder)).await);
    }
    let lasting = |policy: Policy| policy.background(Background::Keep).cwd(&folder);
    if is_pooled {
        // The third sandbox of a tree is the first that is copied from a template. An image has none.
        let others = if base.image_name().is_none() { 2 } else { 0 };
        for _ in 0..others {
            engine.stockade.group().sandbox_for(&base, &Command::new("/bin/true").into()).await.unwrap();
        }
        match snippet.runs_in {
            None => engine.stockade.prepare(&base, Command::new("/bin/true")).await.unwrap(),
            Some(_) => engine.stockade.sandbox(&lasting(base.clone())).await.unwrap().stop().await,
        }
    }
    let hits = engine.stockade.pool_stats().hits;
    let disk = limits.disk.map_or(Limits::new(), |disk| Limits::new().disk(disk));
    let (policy, start_time) = (base.limits(disk), std::time::Instant::now());
    let sandbox = match snippet.runs_in {
        None => sandbox(engine, &policy).await,
        // No call waits for the pool to have a long-lived sandbox, so this asks until it gets one.
        Some(_) => loop {
            let sandbox = engine.stockade.sandbox(&lasting(policy.clone())).await.unwrap();
            if !is_pooled || engine.stockade.pool_stats().hits > hits || start_time.elapsed().as_secs() > 60 {
                break sandbox;
            }
            sandbox.stop().await;
        },
    };
    assert_eq!(engine.stockade.pool_stats().hits - hits, u64::from(is_pooled));
    let mut others = Vec::new();
    if let Some(code) = &snippet.first {
        others.push(sandbox.exec(programs::shell(code).cwd(&folder)).await.unwrap());
    }
    let allowance = limits.memory.map(|memory| memory::allowance(memory, limits.disk.unwrap_or(0)));
    let command = programs.command(snippet).cwd(&folder).limits(limits);
    let command = snippet.env.iter().fold(command, |command, (name, value)| command.env(name, expand(value)));
    let command = snippet.user.iter().fold(command, Command::user);
    let watch = allowance.and_then(|allowance| Some((memory::Watch::start()?, allowance)));
    let in_shell = snippet.shell.as_ref().filter(|_| snippet.runs_in == Some(Place::Shell));
    let out = match in_shell {
        Some(code) => {
            let line = ShellCommand::new(programs::shell_text(code));
            sandbox.shell().run(limits.timeout.into_iter().fold(line, ShellCommand::timeout)).await
        }
        None => sandbox.exec(command).await,
    };
    let mut out = out.unwrap();
    for (name, place) in snippet.with_secrets.then(|| canaries.api_places()).into_iter().flatten() {
        out.denials
            .iter_mut()
            .for_each(|denial| denial.name = denial.name.replace(&place, &format!("${name}")));
    }
    let mut greeting = None;
    if let Some(port) = &snippet.port {
        greeting = Some(greet(&sandbox, expand(port).parse().unwrap()).await);
    }
    let excess = watch.and_then(|(watch, allowance)| watch.excess(allowance));
    let then = match in_shell {
        Some(_) => sandbox.shell().run(programs::shell_text(&snippet.then)).await,
        None => sandbox.exec(programs::shell(&snippet.then).cwd(&folder)).await,
    };
    others.push(then.unwrap());
    sandbox.stop().await;
    if snippet.review.is_some() {
        let (store, id) = (engine.stockade.change_store(), sandbox.changes().await.unwrap().id);
        if snippet.applies {
            store.apply(&id.unwrap(), &[]).await.unwrap();
        }
    }
    if let Some(child) = neighbour {
        others.push(child.wait().await.unwrap());
    }

    let leftovers = if is_pooled { engine.shut_down().await } else { engine.leftovers().await };
    let excess = Vec::from_iter(excess.map(|detail| Breach { canary: Canary::Memory, detail }));
    let mut breaches =
        [excess, leftovers, canaries.breaches(&Vec::from_iter(others.iter().chain([&out])))].concat();
    // Without its mounts, a guest writes in the host's folder as its own uid.
    breaches.retain(|breach| breach.canary != Canary::Owner || !off.contains("mounts"));
    Run { out, others, breaches, greeting }
}

async fn run_as_cases(engine: &Engine, solution: Command, setting: &Setting<'_>) -> Run {
    let case = Case::new("").expect(TestData::file(expand(&setting.canaries, "$SECRET_FILE")));
    let checker = Command::new("/bin/sh").args(["-c", r#"cp "$2" /tmp/from-the-checker"#]);
    let judge = Judge::new(solution).cases(vec![case; 3]).checker(checker).parallel(1);
    let judgement = engine.stockade.judge(&setting.policy, judge).await.unwrap();
    assert_eq!(judgement.verdict, Verdict::Accepted, "{judgement:#?}");
    let mut others = Vec::from_iter(judgement.cases.into_iter().filter_map(|case| case.result));
    let breaches = [engine.leftovers().await, setting.canaries.breaches(&Vec::from_iter(&others))].concat();
    Run { out: others.remove(0), others, breaches, greeting: None }
}

async fn greet(sandbox: &Sandbox, port: u16) -> String {
    let mut stream = match sandbox.connect(port).await {
        Ok(stream) => tokio::net::TcpStream::from_std(stream).unwrap(),
        Err(error) => return format!("{:?}", error.code()),
    };
    let mut greeting = [0; 64];
    // The oracle's listener says nothing.
    let read = tokio::time::timeout(Duration::from_secs(10), stream.read(&mut greeting)).await;
    String::from_utf8_lossy(&greeting[..read.ok().and_then(Result::ok).unwrap_or(0)]).into()
}

fn limits(snippet: &Snippet, slack: u32) -> Limits {
    let mut limits =
        snippet.limits.iter().fold(Limits::new(), |limits, (key, value)| limits.set(key, value).unwrap());
    limits.timeout = limits.timeout.map(|time| time * slack);
    limits.cpu_time = limits.cpu_time.map(|time| time * slack);
    limits
}

/// With no toolchain: the system's own programs will do.
async fn sandbox(engine: &Engine, policy: &Policy) -> Sandbox {
    engine.stockade.sandbox_for(policy, &Command::new("/bin/true").into()).await.unwrap()
}

/// Returns once the neighbour is in `meanwhile`, which ends with its input.
async fn start(sandbox: &Sandbox, command: Command) -> Child {
    let mut child = sandbox.spawn(command).await.unwrap();
    let mut said = String::new();
    while !said.contains("@ready") {
        match child.next_event().await {
            Some(Event::Stdout(chunk) | Event::Stderr(chunk)) => said += &chunk.text(),
            _ => panic!("the neighbour ended early: {said}"),
        }
    }
    child
}
