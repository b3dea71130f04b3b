//! URLs, passwords and tokens.

use std::path::PathBuf;

use super::document::{Document, Place};
use crate::problem::Problem;

/// A value given in place or in a file. The file is read only by who needs it, so a shell that may not read the
/// service's credentials can still find the daemon.
#[derive(Clone, PartialEq, Eq)]
pub enum Secret {
    Inline(String),
    File(PathBuf),
}

impl Secret {
    pub(super) fn either(
        place: &Place,
        name: &str,
        inline: Option<String>,
        file: Option<PathBuf>,
    ) -> Result<Option<Self>, Problem> {
        match (inline, file) {
            (Some(_), Some(_)) => Err(place.problem(name, format!("{name}_file is also set"), "Keep one of the two")),
            (inline, file) => Ok(inline.map(Self::Inline).or(file.map(|file| Self::File(place.path(file))))),
        }
    }

    /// The URL of a server. A `#`, `/` or `?` in its password would end the host early, and send the rest elsewhere.
    pub fn reveal_url(&self, place: &Place) -> Result<String, Problem> {
        let url = self.reveal()?;
        let (authority, rest) =
            url.split_once("://").and_then(|(_, rest)| rest.split_once(['#', '/', '?'])).unwrap_or_default();
        let is_cut = authority.contains(':')
            && !url.starts_with("http")
            && rest.split('=').next().is_some_and(|start| start.contains('@'));
        let remedy = "Percent-encode it: %23 for #, %2F for /, %3F for ? and %40 for @";
        place.require(!is_cut, "url", "the password has a character that is special in a URL", remedy).map(|()| url)
    }

    pub fn reveal(&self) -> Result<String, Problem> {
        match self {
            Self::Inline(text) => Ok(text.trim().to_owned()),
            Self::File(path) => Ok(Document::read(path)?.text.trim().to_owned()),
        }
    }
}
