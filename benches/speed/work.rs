//! What the walls cost a program that is already running.

use std::io::Read;
use std::process::Stdio;
use std::time::Duration;

use stockade::{Command, Event, Policy};

use crate::contenders::{Library, command, finish, stockade_exec};
use crate::rounds::{Contender, Rounds};
use crate::support::{self, process};

const ROUNDS: Rounds = Rounds { rounds: 21, runs_per_turn: 1, pause: Duration::ZERO };
const CPU: &str = "print(sum(n * n % 7 for n in range(8_000_000)))";
/// What a build or an unpacking does: many small files, made, listed, read, renamed and removed.
const FILES: &str = "
import os, shutil, sys
os.chdir(sys.argv[1])
for folder in range(40):
    os.makedirs(f'tree/{folder}/src')
    for file in range(100):
        with open(f'tree/{folder}/src/{file}', 'wb') as out: out.write(bytes(4096))
shutil.copytree('tree', 'copy')
for parent, _, names in os.walk('copy'):
    for name in names:
        with open(f'{parent}/{name}', 'rb') as file: file.read()
        os.rename(f'{parent}/{name}', f'{parent}/{name}.old')
shutil.rmtree('tree'); shutil.rmtree('copy')
";
const GIB: u64 = 1 << 30;
const SOURCE: [&str; 5] = ["/usr/bin/dd", "if=/dev/zero", "bs=64K", "count=16384", "status=none"];

/// The times inside include the sandbox's start.
pub fn inside_and_outside() {
    let library = Library::new(|builder| builder);
    let (memory, disk) = (tempfile::tempdir_in("/dev/shm").unwrap(), support::public_folder());
    let policy = Policy::default().write_at(&disk, "/disk");
    let cases = [
        ("CPU-bound", CPU, "", ""),
        ("files, on a tmpfs", FILES, memory.path().to_str().unwrap(), "/workspace"),
        ("files, in a host folder", FILES, disk.path().to_str().unwrap(), "/disk"),
    ];
    for (title, code, outside, inside) in cases {
        let python = "/usr/bin/python3";
        let mut contenders: [Contender<'_>; 2] = [
            (
                "outside",
                Box::new(|| {
                    finish(command(&[python, "-c", code, outside]).env_clear().stdout(Stdio::null()))
                }),
            ),
            (
                "inside",
                Box::new(|| drop(library.run(&policy, Command::new(python).args(["-c", code, inside])))),
            ),
        ];
        ROUNDS.compare(title, 1, &mut contenders);
    }
}

pub fn stream() {
    let library = Library::new(|builder| builder);
    let (heap, mut most) = (process::heap_kb(std::process::id()), [0; 2]);
    let [of_library, of_command] = &mut most;
    let events = async |most: &mut u64| {
        let sandbox = library.stockade.sandbox(&Policy::default()).await.unwrap();
        let mut child = sandbox.spawn(Command::new(SOURCE[0]).args(&SOURCE[1..])).await.unwrap();
        let mut meter = Meter { pid: std::process::id(), total: 0, most };
        while let Some(Event::Stdout(chunk)) = child.next_event().await {
            meter.add(chunk.bytes().len());
        }
        assert_eq!(meter.total, GIB);
    };
    let mut contenders: [Contender<'_>; 3] = [
        ("plain pipe", Box::new(|| drain(&mut command(&SOURCE), &mut 0))),
        ("library, as events", Box::new(|| library.runtime.block_on(events(of_library)))),
        (
            "stockade exec, into a pipe",
            Box::new(|| drain(stockade_exec().arg("--").args(SOURCE), of_command)),
        ),
    ];
    Rounds { rounds: 7, ..ROUNDS }.compare("1 GiB through stdout", 1, &mut contenders);
    drop(contenders);
    println!(
        "The library's heap grew by {} kB. The command's was at most {} kB.",
        most[0].saturating_sub(heap),
        most[1]
    );
}

/// Looks at a process's heap after each 64 MiB.
struct Meter<'a> {
    pid: u32,
    total: u64,
    most: &'a mut u64,
}

impl Meter<'_> {
    fn add(&mut self, length: usize) {
        let before = self.total >> 26;
        self.total += length as u64;
        if self.total >> 26 > before && self.total < GIB {
            *self.most = process::heap_kb(self.pid).max(*self.most);
        }
    }
}

fn drain(command: &mut std::process::Command, most: &mut u64) {
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let (mut pipe, mut buffer) = (child.stdout.take().unwrap(), vec![0; 64 << 10]);
    let mut meter = Meter { pid: child.id(), total: 0, most };
    while let length @ 1.. = pipe.read(&mut buffer).unwrap() {
        meter.add(length);
    }
    assert!(child.wait().unwrap().success() && meter.total == GIB);
}
