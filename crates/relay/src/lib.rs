//! Internal to Forebay: moves messages from an MSMQ queue to an inbox.
//!
//! A message leaves the queue only after the inbox has answered 202 for it. After any failure
//! the relay starts again from the head of the queue, and a repeat carries the same id.

mod inbox;
mod message;
#[cfg(windows)]
pub mod native;

use std::time::Duration;

pub use inbox::HttpInbox;
pub use message::Message;

const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// An open queue. Errors name the cause and the remedy.
pub trait Queue {
    /// The message at the head, which stays there; `None` if none came in a while.
    fn peek(&mut self) -> Result<Option<Message>, String>;

    /// Succeeds also when the message has already gone, as by expiry.
    fn remove(&mut self, lookup_id: u64) -> Result<(), String>;
}

pub trait Inbox {
    /// Succeeds only if the message is on the inbox's disk.
    fn post(&self, message: &Message) -> Result<(), String>;
}

/// Relays for ever, and opens the queue again after each failure.
pub fn run<Q: Queue>(mut open: impl FnMut() -> Result<Q, String>, inbox: &impl Inbox) -> ! {
    let (mut wait, mut last_error) = (FIRST_WAIT, None);
    loop {
        let Err(error) = open().and_then(|mut queue| -> Result<std::convert::Infallible, _> {
            loop {
                relay_one(&mut queue, inbox)?;
                wait = FIRST_WAIT;
                if last_error.take().is_some() {
                    eprintln!("relaying again");
                }
            }
        });
        if last_error.as_ref() != Some(&error) {
            eprintln!("{error}; messages stay in the queue, and the relay will try again");
        }
        last_error = Some(error);
        std::thread::sleep(wait);
        wait = (wait * 2).min(LONGEST_WAIT);
    }
}

fn relay_one(queue: &mut impl Queue, inbox: &impl Inbox) -> Result<(), String> {
    let Some(message) = queue.peek()? else { return Ok(()) };
    inbox.post(&message)?;
    // Not "the head": a message of higher priority may have taken that place by now.
    queue.remove(message.lookup_id)
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// Lookup ids, head first.
    struct Waiting<'a>(&'a RefCell<Vec<u64>>);

    impl Queue for Waiting<'_> {
        fn peek(&mut self) -> Result<Option<Message>, String> {
            Ok(self
                .0
                .borrow()
                .first()
                .map(|&lookup_id| Message { lookup_id, ..Message::default() }))
        }

        fn remove(&mut self, lookup_id: u64) -> Result<(), String> {
            self.0.borrow_mut().retain(|id| *id != lookup_id);
            Ok(())
        }
    }

    impl<F: Fn(&Message) -> Result<(), String>> Inbox for F {
        fn post(&self, message: &Message) -> Result<(), String> {
            self(message)
        }
    }

    #[test]
    fn a_message_that_the_inbox_did_not_take_stays() {
        let ids = RefCell::new(vec![1, 2]);
        let outcome = relay_one(&mut Waiting(&ids), &|_: &Message| Err("503".to_owned()));
        assert_eq!((outcome, ids.take()), (Err("503".to_owned()), vec![1, 2]));
    }

    #[test]
    fn a_message_that_overtakes_the_posted_one_is_not_removed_in_its_place() {
        let ids = RefCell::new(vec![1, 2]);
        let overtaken = |_: &Message| {
            ids.borrow_mut().insert(0, 9);
            Ok(())
        };
        relay_one(&mut Waiting(&ids), &overtaken).unwrap();
        assert_eq!(ids.take(), [9, 2]);
    }
}
