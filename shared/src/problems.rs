//! What is wrong right now, by topic. Each is logged when it starts and when it ends, and shows in `status`.

use std::{collections::BTreeMap, fmt::Display};

use parking_lot::Mutex;

#[derive(Debug, Default)]
pub struct Problems(Mutex<BTreeMap<String, String>>);

impl Problems {
    pub fn set(&self, topic: &str, problem: Option<String>) {
        let mut problems = self.0.lock();
        match problem {
            Some(text) if problems.get(topic) != Some(&text) => {
                tracing::warn!("{text}");
                problems.insert(topic.to_owned(), text);
            }
            None if problems.remove(topic).is_some() => tracing::info!("{topic}: fine again"),
            _ => {}
        }
    }

    /// Sets the topic's problem from a failure, with its chain of causes, or clears it.
    pub fn track<T>(
        &self,
        topic: &str,
        summary: &str,
        outcome: Result<T, impl Display>,
    ) -> Option<T> {
        self.set(topic, outcome.as_ref().err().map(|error| format!("{summary}: {error:#}")));
        outcome.ok()
    }

    /// Drops the problems of things that are no longer configured.
    pub fn forget(&self, topic_prefix: &str) {
        self.0.lock().retain(|topic, _| !topic.starts_with(topic_prefix));
    }

    pub fn get(&self, topic: &str) -> Option<String> {
        self.0.lock().get(topic).cloned()
    }

    pub fn list(&self) -> Vec<String> {
        self.0.lock().values().cloned().collect()
    }
}
