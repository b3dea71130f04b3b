//! A fault in a file that the operator wrote: where it is, its cause and its remedy.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub file: PathBuf,
    pub line: Option<usize>,
    pub cause: String,
    pub remedy: String,
}

impl Problem {
    pub fn new(file: &Path, line: Option<usize>, cause: impl fmt::Display, remedy: impl fmt::Display) -> Self {
        Self { file: file.to_owned(), line, cause: redact(&cause.to_string()), remedy: remedy.to_string() }
    }

    pub fn unreadable(file: &Path, error: &std::io::Error) -> Self {
        Self::new(file, None, format!("cannot be read: {error}"), "Check the path, and that this user may read it")
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.file.display())?;
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        write!(f, ": {}. {}.", self.cause.trim_end().trim_end_matches('.'), self.remedy)
    }
}

impl std::error::Error for Problem {}

/// Hides the credentials of any URL in a message.
pub fn redact(message: &str) -> String {
    static SECRET: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(://)[^"]*(@)|((?i:pass|password|token)=)[^&\s"]*"#).expect("a valid pattern"));
    SECRET.replace_all(message, "${1}${3}***${2}").into_owned()
}

/// Quotes a user's text for a message, cut to a readable length and with control characters escaped.
pub fn quote(text: &str) -> String {
    let start: String = text.chars().take(80).collect();
    format!("{start:?}{}", if start.len() < text.len() { "…" } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_hidden() {
        assert_eq!(redact(r#"string "mysql://u:p@/ss@db/shop""#), r#"string "mysql://***@db/shop""#);
        assert_eq!(redact("postgres://db/shop?password=abc&x=1"), "postgres://db/shop?password=***&x=1");
    }
}
