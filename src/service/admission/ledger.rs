//! The books of the admission: what runs, what waits, and whose turn it is. It knows no clock.

use std::collections::VecDeque;

use tokio::sync::oneshot;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Need {
    /// 1 for a command, and 0 for a file call.
    pub commands: u32,
    pub memory: u64,
    pub descriptors: u64,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Caps {
    pub commands: u32,
    pub memory: u64,
    pub descriptors: u64,
    pub queued: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Load {
    pub granted: Need,
    pub queued: usize,
}

pub(super) struct Ledger {
    caps: Caps,
    load: Load,
    accounts: Vec<Book>,
    /// The accounts that have something waiting, the one that was served last at the back.
    turns: VecDeque<usize>,
    last_ticket: u64,
}

#[derive(Default)]
struct Book {
    caps: Caps,
    granted: Need,
    queue: VecDeque<Waiter>,
}

struct Waiter {
    ticket: u64,
    need: Need,
    wake: Option<oneshot::Sender<()>>,
}

impl Need {
    pub fn command(memory: u64) -> Self {
        Self { commands: 1, memory, descriptors: 0 }
    }

    pub fn memory(memory: u64) -> Self {
        Self { commands: 0, memory, descriptors: 0 }
    }

    /// One that can add `growth` bytes to what its sandbox holds.
    pub fn file_call(growth: u64) -> Self {
        Self::memory(growth).with_descriptors(crate::service::descriptors::FILE_CALL)
    }

    pub fn with_descriptors(self, descriptors: u64) -> Self {
        Self { descriptors, ..self }
    }

    /// What a client can narrow to need less.
    pub(super) fn limit(self) -> &'static str {
        if self.commands > 0 { "limits.memory" } else { "the sandbox's limits.disk" }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            commands: self.commands + other.commands,
            memory: self.memory.saturating_add(other.memory),
            descriptors: self.descriptors + other.descriptors,
        }
    }

    fn minus(self, other: Self) -> Self {
        Self {
            commands: self.commands - other.commands,
            memory: self.memory.saturating_sub(other.memory),
            descriptors: self.descriptors - other.descriptors,
        }
    }

    /// Whether `more` fits on top of this. What it does not ask for cannot stand in its way.
    fn has_room(self, more: Self, caps: Caps) -> bool {
        let total = self.plus(more);
        (more.commands == 0 || total.commands <= caps.commands)
            && (more.memory == 0 || total.memory <= caps.memory)
            && (more.descriptors == 0 || total.descriptors <= caps.descriptors)
    }
}

impl Ledger {
    pub fn new(caps: Caps) -> Self {
        Self { caps, load: Load::default(), accounts: Vec::new(), turns: VecDeque::new(), last_ticket: 0 }
    }

    /// Accounts are never closed, so an index stays good.
    pub fn open_account(&mut self) -> usize {
        self.accounts.push(Book::default());
        self.accounts.len() - 1
    }

    pub fn set_caps(&mut self, account: usize, caps: Caps) {
        self.accounts[account].caps = caps;
        self.serve();
    }

    pub fn host(&self) -> (Load, Caps) {
        (self.load, self.caps)
    }

    pub fn load(&self, account: usize) -> Load {
        Load { granted: self.accounts[account].granted, queued: self.accounts[account].queue.len() }
    }

    pub fn most_memory(&self, account: usize) -> u64 {
        self.accounts[account].caps.memory.min(self.caps.memory)
    }

    pub fn most_descriptors(&self, account: usize) -> u64 {
        self.accounts[account].caps.descriptors
    }

    /// Returns a ticket and, if it has to wait, what wakes it. The error says which cap is in the way.
    pub fn ask(
        &mut self,
        account: usize,
        need: Need,
    ) -> Result<(u64, Option<oneshot::Receiver<()>>), String> {
        let book = &self.accounts[account];
        let claimed = book.queue.iter().fold(book.granted, |sum, waiter| sum.plus(waiter.need));
        if !claimed.has_room(need, book.caps) && book.queue.len() >= book.caps.queued as usize {
            return Err(book.why_not(claimed, need));
        }
        self.last_ticket += 1;
        if self.fits(account, need) {
            self.exchange(account, Need::default(), need);
            return Ok((self.last_ticket, None));
        }
        // No tenant can keep another out of the queue.
        let is_first = self.accounts[account].queue.is_empty() && self.caps.queued > 0;
        if self.load.queued >= self.caps.queued as usize && !is_first {
            return Err("the service is full, and so is its queue. Try again".into());
        }
        let (wake, turn) = oneshot::channel();
        let queue = &mut self.accounts[account].queue;
        queue.push_back(Waiter { ticket: self.last_ticket, need, wake: Some(wake) });
        self.load.queued += 1;
        if queue.len() == 1 {
            self.turns.push_back(account);
        }
        Ok((self.last_ticket, Some(turn)))
    }

    /// False if the ticket is not waiting.
    pub fn withdraw(&mut self, account: usize, ticket: u64) -> bool {
        let place = self.accounts[account].queue.iter().position(|waiter| waiter.ticket == ticket);
        // It may have held others back.
        place.and_then(|place| self.dequeue(account, place)).map(|_| self.serve()).is_some()
    }

    /// Replaces one reservation with another, and serves whoever then fits.
    pub fn exchange(&mut self, account: usize, old: Need, new: Need) {
        self.book(account, old, new);
        if old.commands > new.commands || old.memory > new.memory || old.descriptors > new.descriptors {
            self.serve();
        }
    }

    pub fn close(&mut self) {
        self.caps = Caps::default();
        self.accounts.iter_mut().flat_map(|book| &mut book.queue).for_each(|waiter| waiter.wake = None);
    }

    fn book(&mut self, account: usize, old: Need, new: Need) {
        for granted in [&mut self.load.granted, &mut self.accounts[account].granted] {
            *granted = granted.minus(old).plus(new);
        }
    }

    fn fits(&self, account: usize, need: Need) -> bool {
        let book = &self.accounts[account];
        book.granted.has_room(need, book.caps)
            && self.load.granted.has_room(need, self.caps)
            && (need.memory == 0 || !self.is_someone_poorer(account, book.granted.plus(need).memory))
    }

    /// Whether another tenant waits for the host's memory, and would still have less than `memory` once
    /// it got it. Without this, a tenant's small requests could pass another's large one for ever.
    fn is_someone_poorer(&self, account: usize, memory: u64) -> bool {
        self.turns.iter().filter(|other| **other != account).map(|other| &self.accounts[*other]).any(|book| {
            book.queue.front().is_some_and(|Waiter { need, .. }| {
                book.granted.has_room(*need, book.caps)
                    && !self.load.granted.has_room(Need::memory(need.memory), self.caps)
                    && book.granted.plus(*need).memory < memory
            })
        })
    }

    /// One request from each account in turn. One that does not fit is passed over, because waiting
    /// for it would let a tenant with large requests stall the others.
    fn serve(&mut self) {
        let next = |ledger: &Self| {
            ledger.turns.iter().find_map(|&account| {
                let mut queue = ledger.accounts[account].queue.iter();
                Some((account, queue.position(|waiter| ledger.fits(account, waiter.need))?))
            })
        };
        while let Some((account, place)) = next(self)
            && let Some(waiter) = self.dequeue(account, place)
        {
            if let Some(turn) = self.turns.iter().position(|other| *other == account) {
                self.turns.remove(turn);
                self.turns.push_back(account);
            }
            self.book(account, Need::default(), waiter.need);
            // If it has just given up, its permit gives this back.
            let _ = waiter.wake.map(|wake| wake.send(()));
        }
    }

    fn dequeue(&mut self, account: usize, place: usize) -> Option<Waiter> {
        let waiter = self.accounts[account].queue.remove(place)?;
        self.load.queued -= 1;
        if self.accounts[account].queue.is_empty() {
            self.turns.retain(|other| *other != account);
        }
        Some(waiter)
    }
}

impl Book {
    fn why_not(&self, claimed: Need, need: Need) -> String {
        if !claimed.has_room(Need::command(0), self.caps) && need.commands > 0 {
            return format!(
                "you are at your cap of {} commands at once. Wait for one to end",
                self.caps.commands
            );
        }
        if !claimed.has_room(Need::default().with_descriptors(need.descriptors), self.caps) {
            return "your commands, interpreters and file calls have your share of the service's open files. \
                    Wait for one to end".into();
        }
        let limit = need.limit();
        let [need, claimed, cap] =
            [need.memory, claimed.memory, self.caps.memory].map(|bytes| bytes.div_ceil(1 << 20));
        format!(
            "this needs {need} MiB of memory, and your commands, sandboxes and interpreters have {claimed} of your \
             {cap} MiB. Wait, delete a sandbox, end an interpreter, or ask for less with {limit}"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOMY: Caps = Caps { commands: 100, memory: 100, descriptors: 100, queued: 100 };

    fn ledger(host: Caps, tenants: [Caps; 2]) -> Ledger {
        let mut ledger = Ledger::new(host);
        for caps in tenants {
            let account = ledger.open_account();
            ledger.set_caps(account, caps);
        }
        ledger
    }

    #[test]
    fn a_long_queue_does_not_delay_another_tenants_turn() {
        let mut ledger = ledger(Caps { commands: 1, ..ROOMY }, [ROOMY; 2]);
        let one = Need::command(1);
        assert!(ledger.ask(0, one).unwrap().1.is_none());
        let mut waiting =
            Vec::from([0, 0, 0, 0, 1, 1].map(|tenant| (tenant, ledger.ask(tenant, one).unwrap().1.unwrap())));
        let mut order = vec![0];
        while !waiting.is_empty() {
            ledger.exchange(*order.last().unwrap(), one, Need::default());
            let woken = waiting.iter_mut().position(|(_, turn)| turn.try_recv().is_ok()).unwrap();
            order.push(waiting.remove(woken).0);
        }
        assert_eq!(order, [0, 0, 1, 0, 1, 0, 0]);
        assert_eq!(ledger.host().0, Load { granted: one, queued: 0 });
    }

    #[test]
    fn a_tenant_waits_past_its_own_caps_only_as_far_as_its_queue_goes() {
        let mut ledger = ledger(
            ROOMY,
            [
                Caps { commands: 1, memory: 10, queued: 0, ..ROOMY },
                Caps { commands: 1, memory: 10, queued: 1, ..ROOMY },
            ],
        );
        assert!(ledger.ask(0, Need::command(6)).unwrap().1.is_none());
        assert!(ledger.ask(0, Need::command(1)).unwrap_err().contains("1 commands"));
        assert!(ledger.ask(0, Need::memory(5)).unwrap_err().contains("memory"));
        assert!(ledger.ask(0, Need::memory(4)).unwrap().1.is_none());
        let answers = [(); 3].map(|()| ledger.ask(1, Need::command(1)).map(|(_, turn)| turn.is_some()).ok());
        assert_eq!(answers, [Some(false), Some(true), None]);
    }

    #[test]
    fn the_hosts_memory_is_never_promised_twice_and_its_queue_is_bounded() {
        let mut ledger = ledger(Caps { memory: 10, queued: 1, ..ROOMY }, [ROOMY; 2]);
        assert!(ledger.ask(0, Need::command(6)).unwrap().1.is_none());
        let (ticket, turn) = ledger.ask(1, Need::command(5)).unwrap();
        assert!(turn.is_some());
        assert!(ledger.ask(1, Need::command(5)).unwrap_err().contains("queue"));
        assert!(ledger.ask(1, Need::command(4)).unwrap().1.is_none());
        assert!(ledger.withdraw(1, ticket) && !ledger.withdraw(1, ticket));
        assert_eq!(
            ledger.host().0,
            Load { granted: Need { commands: 2, memory: 10, descriptors: 0 }, queued: 0 }
        );
    }

    #[test]
    fn a_full_queue_still_takes_each_tenants_first_request() {
        let mut ledger = ledger(Caps { commands: 1, queued: 2, ..ROOMY }, [ROOMY; 2]);
        let answers = [0, 0, 0, 0, 1, 1].map(|tenant| ledger.ask(tenant, Need::command(1)).is_ok());
        assert_eq!(answers, [true, true, true, false, true, false]);
    }

    #[test]
    fn a_tenant_that_has_more_does_not_pass_one_that_waits_for_memory() {
        let mut ledger = ledger(Caps { memory: 10, ..ROOMY }, [ROOMY; 2]);
        let small = Need::command(1);
        (0..8).for_each(|_| drop(ledger.ask(0, small).unwrap()));
        let mut large = ledger.ask(1, Need::command(4)).unwrap().1.unwrap();
        for _ in 0..2 {
            assert!(ledger.ask(0, small).unwrap().1.is_some());
            ledger.exchange(0, small, Need::default());
        }
        assert_eq!((large.try_recv(), ledger.load(0).granted.memory), (Ok(()), 6));
    }
}
