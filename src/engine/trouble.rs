//! Something that an operator should know, with what to do about it.

use serde::Serialize;

use super::Engine;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Readers feel it, or will.
    Error,
    Warning,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Trouble {
    /// Stays the same while the trouble lasts, such as `held product`.
    pub topic: String,
    pub severity: Severity,
    pub message: String,
    pub remedy: String,
}

impl Trouble {
    pub fn error(topic: impl Into<String>, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { topic: topic.into(), severity: Severity::Error, message: message.into(), remedy: remedy.into() }
    }

    pub fn warning(topic: impl Into<String>, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, ..Self::error(topic, message, remedy) }
    }
}

impl std::fmt::Display for Trouble {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}. {}.", self.message.trim_end_matches('.'), self.remedy)
    }
}

impl Engine {
    /// Reports a trouble of some background work, until [`Self::clear`].
    pub fn raise(&self, trouble: Trouble) {
        self.troubles.lock().insert(trouble.topic.clone(), trouble);
    }

    pub fn clear(&self, topic: &str) {
        self.troubles.lock().remove(topic);
    }

    /// Raises or clears `topic` by how some work went.
    pub fn report<T, E: std::fmt::Display>(
        &self,
        topic: &str,
        severity: Severity,
        result: Result<T, E>,
        remedy: &str,
    ) -> Option<T> {
        match &result {
            Ok(_) => self.clear(topic),
            Err(error) => {
                self.raise(Trouble { severity, ..Trouble::error(topic, format!("{topic}: {error:#}"), remedy) })
            }
        }
        result.ok()
    }

    pub fn raised(&self) -> Vec<Trouble> {
        self.troubles.lock().values().cloned().collect()
    }
}
