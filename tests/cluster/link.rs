//! A TCP relay on loopback, which a test can cut.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::spawn;

pub struct Link {
    pub port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    mended: Condvar,
}

#[derive(Default)]
struct State {
    is_cut: bool,
    is_closed: bool,
    cut_at: Option<&'static str>,
    /// What waits for the link to be mended.
    held: String,
    /// The first MiB that has passed, either way.
    seen: String,
}

impl Link {
    pub fn to(target: u16) -> Self {
        let (listener, shared) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Shared>::default());
        let (port, for_all) = (listener.local_addr().unwrap().port(), shared.clone());
        spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(("127.0.0.1", target)) else { continue };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let (from, to, shared) =
                        (from.try_clone().unwrap(), to.try_clone().unwrap(), for_all.clone());
                    spawn(move || shared.copy(from, to));
                }
            }
        });
        Self { port, shared }
    }

    /// As on a real network, what is sent meanwhile is not refused, and arrives once the link is mended.
    pub fn cut(&self) {
        self.state().is_cut = true;
    }

    /// Each connection ends as soon as it is used, as if the server had stopped.
    pub fn close(&self) {
        self.state().is_closed = true;
    }

    /// Cuts it just before `text` would pass.
    pub fn cut_at_next(&self, text: &'static str) {
        self.state().cut_at = Some(text);
    }

    pub fn mend(&self) {
        let seen = self.seen();
        *self.state() = State { seen, ..State::default() };
        self.shared.mended.notify_all();
    }

    pub fn is_holding(&self, text: &str) -> bool {
        self.state().held.contains(text)
    }

    pub fn seen(&self) -> String {
        self.state().seen.clone()
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.shared.state.lock().unwrap()
    }
}

impl Shared {
    fn copy(&self, mut from: TcpStream, mut to: TcpStream) {
        let (mut buffer, _) = (vec![0; 64 << 10], to.set_nodelay(true));
        loop {
            let length = from.read(&mut buffer).unwrap_or(0);
            let (text, mut state) = (String::from_utf8_lossy(&buffer[..length]), self.state.lock().unwrap());
            if state.is_closed {
                return drop([from, to].map(|end| end.shutdown(Shutdown::Both)));
            }
            state.is_cut |= state.cut_at.is_some_and(|mark| text.contains(mark));
            if state.is_cut {
                state.held += &text;
            } else if state.seen.len() < 1 << 20 {
                state.seen += &text;
            }
            drop(self.mended.wait_while(state, |state| state.is_cut));
            if length == 0 || to.write_all(&buffer[..length]).is_err() {
                return drop(to.shutdown(Shutdown::Write));
            }
        }
    }
}
