//! What is wrong right now, by topic. Each is logged when it starts and when it ends, and shows in `status`.

use std::{
    collections::BTreeMap,
    fmt::Display,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

/// A topic, and the number of the `Problem` that reports it; 0 if none does.
type Key = (String, u64);

#[derive(Debug, Default)]
pub struct Problems {
    texts: Mutex<BTreeMap<Key, String>>,
    guards: AtomicU64,
}

/// One part's report on one topic. Dropping it clears the report, so a part that stops takes its problems with it.
pub struct Problem {
    problems: Arc<Problems>,
    key: Key,
}

fn failure<T>(summary: &str, outcome: &Result<T, impl Display>) -> Option<String> {
    outcome.as_ref().err().map(|error| format!("{summary}: {error:#}"))
}

impl Problems {
    pub fn guard(self: &Arc<Self>, topic: impl Into<String>) -> Problem {
        let number = self.guards.fetch_add(1, Relaxed) + 1;
        Problem { problems: self.clone(), key: (topic.into(), number) }
    }

    fn store(&self, key: &Key, problem: Option<String>) {
        let mut texts = self.texts.lock();
        match problem {
            Some(text) if texts.get(key) != Some(&text) => {
                tracing::warn!("{text}");
                texts.insert(key.clone(), text);
            }
            None if texts.remove(key).is_some() => tracing::info!("{}: fine again", key.0),
            _ => {}
        }
    }

    /// For a topic that lasts as long as the process.
    pub fn set(&self, topic: &str, problem: Option<String>) {
        self.store(&(topic.to_owned(), 0), problem);
    }

    /// Sets the topic's problem from a failure, with its chain of causes, or clears it.
    pub fn track<T>(
        &self,
        topic: &str,
        summary: &str,
        outcome: Result<T, impl Display>,
    ) -> Option<T> {
        self.set(topic, failure(summary, &outcome));
        outcome.ok()
    }

    /// Drops the problems of things that are no longer configured.
    pub fn forget(&self, topic_prefix: &str) {
        self.texts.lock().retain(|(topic, _), _| !topic.starts_with(topic_prefix));
    }

    pub fn get(&self, topic: &str) -> Option<String> {
        self.texts.lock().iter().rfind(|(key, _)| key.0 == topic).map(|(_, text)| text.clone())
    }

    pub fn list(&self) -> Vec<String> {
        self.texts.lock().values().cloned().collect()
    }
}

impl Problem {
    pub fn set(&self, problem: Option<String>) {
        self.problems.store(&self.key, problem);
    }

    /// As `Problems::track`.
    pub fn track<T>(&self, summary: &str, outcome: Result<T, impl Display>) -> Option<T> {
        self.set(failure(summary, &outcome));
        outcome.ok()
    }
}

impl Drop for Problem {
    fn drop(&mut self) {
        self.problems.texts.lock().remove(&self.key);
    }
}
