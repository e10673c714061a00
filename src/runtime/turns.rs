//! Switches that share a tag run in the order in which they were asked for. Others run side by side.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashMap;

use crate::switching::Pending;

/// What a switch will do to one tag.
#[derive(Clone)]
pub(crate) enum Intent {
    Pause,
    Resume(Arc<Pending>),
    /// A thread is using the tag's memory as it is. Several such turns run side by side.
    Hold(ThreadId),
    /// The tag will stay paused or resident as it is.
    Other,
}

impl Intent {
    /// A resume reports its end just before it gives up its turn.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Resume(pending) if pending.is_done())
    }
}

#[derive(Default)]
struct Queues {
    /// The numbers of the turns that name each tag, oldest first.
    by_tag: FxHashMap<Arc<str>, VecDeque<(u64, Intent)>>,
    newest: u64,
}

#[derive(Default)]
pub(crate) struct Turns {
    queues: Mutex<Queues>,
    moved: Condvar,
}

impl Turns {
    /// Joins the queue of each tag, without waiting. No tag may be named twice.
    pub fn join(self: &Arc<Self>, tags: impl IntoIterator<Item = (Arc<str>, Intent)>) -> Turn {
        let mut queues = self.queues.lock();
        queues.newest += 1;
        let number = queues.newest;
        let join = |(tag, intent): (Arc<str>, _)| {
            queues.by_tag.entry(tag.clone()).or_default().push_back((number, intent));
            tag
        };
        Turn { turns: self.clone(), number, tags: tags.into_iter().map(join).collect() }
    }

    /// What is being done to `tag` now.
    pub fn current(&self, tag: &str) -> Option<Intent> {
        self.queues.lock().by_tag.get(tag)?.front().map(|(_, intent)| intent.clone())
    }

    /// The last pause or resume of `tag` that has been asked for and has not ended.
    pub fn last_switch(&self, tag: &str) -> Option<Intent> {
        let queues = self.queues.lock();
        let mut intents = queues.by_tag.get(tag)?.iter().map(|(_, intent)| intent);
        intents.rfind(|intent| matches!(intent, Intent::Pause | Intent::Resume(_))).cloned()
    }

    /// Whether a pause of `tag` has been asked for and has not ended.
    pub fn has_pause(&self, tag: &str) -> bool {
        self.has(tag, |intent| matches!(intent, Intent::Pause))
    }

    /// Whether the calling thread holds `tag`, and so would wait for ever for another turn.
    pub fn is_held_here(&self, tag: &str) -> bool {
        self.has(
            tag,
            |intent| matches!(intent, Intent::Hold(holder) if *holder == thread::current().id()),
        )
    }

    fn has(&self, tag: &str, is_wanted: impl Fn(&Intent) -> bool) -> bool {
        let queues = self.queues.lock();
        queues
            .by_tag
            .get(tag)
            .is_some_and(|queue| queue.iter().any(|(_, intent)| is_wanted(intent)))
    }

    pub fn wait_until_empty(&self) {
        self.moved.wait_while(&mut self.queues.lock(), |queues| !queues.by_tag.is_empty());
    }
}

/// A place in the queues, which is given up when dropped.
pub(crate) struct Turn {
    turns: Arc<Turns>,
    number: u64,
    tags: Vec<Arc<str>>,
}

impl Turn {
    pub fn wait(&self) {
        self.turns.moved.wait_while(&mut self.turns.queues.lock(), |queues| !self.has_come(queues));
    }

    /// What the turn before this one does to each tag, if it is the only one besides holds.
    pub fn sole_predecessor(&self) -> Option<FxHashMap<Arc<str>, Intent>> {
        let (queues, mut sole) = (self.turns.queues.lock(), None);
        let mut intents = FxHashMap::default();
        for tag in &self.tags {
            let earlier = queues.by_tag[tag].iter().filter(|&&(number, _)| number < self.number);
            for (number, intent) in earlier.filter(|(_, intent)| !matches!(intent, Intent::Hold(_)))
            {
                (sole.get_or_insert(number) == &number).then_some(())?;
                intents.insert(tag.clone(), intent.clone());
            }
        }
        Some(intents)
    }

    /// Whether anything but holds is queued for one of its tags.
    pub fn is_awaited(&self) -> bool {
        self.tags.iter().any(|tag| self.turns.has(tag, |intent| !matches!(intent, Intent::Hold(_))))
    }

    fn has_come(&self, queues: &Queues) -> bool {
        self.tags.iter().all(|tag| {
            let queue = &queues.by_tag[tag];
            let mut holds =
                queue.iter().take_while(|(_, intent)| matches!(intent, Intent::Hold(_)));
            queue[0].0 == self.number || holds.any(|&(number, _)| number == self.number)
        })
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut queues = self.turns.queues.lock();
        for tag in &self.tags {
            let Some(queue) = queues.by_tag.get_mut(tag) else { continue };
            queue.retain(|&(number, _)| number != self.number);
            if queue.is_empty() {
                queues.by_tag.remove(tag);
            }
        }
        self.turns.moved.notify_all();
    }
}
