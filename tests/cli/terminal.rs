//! `--tty`, from a terminal that the test made.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::OwnedFd;

use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

use crate::harness::{BINARY, Launch, Running, Scene, arguments};
use crate::support::wait_until;

struct Seat {
    master: File,
    slave: OwnedFd,
    settings: String,
    running: Running,
    _scene: Scene,
}

impl Seat {
    fn new(options: &str, program: &[&str]) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags).unwrap();
        pty::unlockpt(&master).unwrap();
        let slave = pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        rustix::io::ioctl_fionbio(&master, true).unwrap();
        resize(&slave, 30, 100);
        let (scene, settings) = (Scene::new(), settings(&slave));
        let mut command = scene.program("setsid");
        command.args(["--ctty", BINARY]).args(arguments(&format!("exec --tty {options} --"))).args(program);
        let end = || slave.try_clone().unwrap();
        let running = command.stdin(end()).stdout(end()).stderr(end()).start();
        Self { master: master.into(), slave, settings, running, _scene: scene }
    }

    /// Types `keys`, and returns the screen up to `answer` or a little beyond.
    fn ask(&mut self, keys: &str, answer: &str) -> String {
        self.master.write_all(keys.as_bytes()).unwrap();
        let mut screen = Vec::new();
        wait_until(&format!("the screen shows {answer:?}"), || {
            assert_eq!(self.master.read_to_end(&mut screen).unwrap_err().kind(), ErrorKind::WouldBlock);
            String::from_utf8_lossy(&screen).contains(answer)
        });
        String::from_utf8_lossy(&screen).into()
    }

    /// The exit status, once the terminal is as it was.
    fn leave(self) -> i32 {
        let code = self.running.finish().code;
        assert_eq!(settings(&self.slave), self.settings);
        code
    }
}

fn settings(terminal: &OwnedFd) -> String {
    format!("{:?}", tcgetattr(terminal).unwrap())
}

fn resize(terminal: &OwnedFd, rows: u16, columns: u16) {
    tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}

#[test]
fn bash_is_a_usable_shell_and_the_terminal_is_restored() {
    let mut seat = Seat::new("--env PS1=prompt>", &["bash", "--norc"]);
    seat.ask("", "prompt>");
    assert_ne!(settings(&seat.slave), seat.settings);
    seat.ask("stty size\r", "30 100\r\n");
    seat.ask("cat /etc/hostn\t\r", "stockade\r\n");
    seat.ask("sh -c 'echo $((6 * 7)); exec sleep 300'\r", "42\r\n");
    seat.ask("\x03", "prompt>");
    resize(&seat.slave, 50, 132);
    seat.ask("until stty size | grep -v '^30 '; do sleep 0.05; done\r", "50 132\r\n");
    seat.ask("exit 7\r", "exit");
    assert_eq!(seat.leave(), 7);
}

#[test]
fn the_terminal_is_restored_however_the_run_ends() {
    let stubborn = ["sh", "-c", r"trap '' INT; printf '\033[?25l'; echo ready; sleep 100"];
    let mut seat = Seat::new("--timeout 2s", &stubborn);
    assert!(seat.ask("", "Raise it with --timeout\r\n").contains("\x1b[?25h"));
    assert_eq!(seat.leave(), 124);

    let mut seat = Seat::new("", &stubborn);
    seat.ask("", "ready");
    seat.ask("\x03\x1d\x1d\x1d", "\x1b[?25h");
    assert_eq!(seat.leave(), 130);

    let mut seat = Seat::new("", &stubborn);
    seat.ask("", "ready");
    seat.running.signal(Signal::TERM);
    assert_eq!(seat.leave(), 143);

    assert_eq!(Seat::new("", &["no-such-program"]).leave(), 127);
}

#[test]
fn a_terminal_needs_none_outside() {
    assert_eq!(crate::harness::shell("--tty", "stty size; cat").ok(), "24 80\r\n");
}
