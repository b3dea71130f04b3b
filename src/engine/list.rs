//! A rule's list, as it is in force.

use std::sync::Arc;

use crate::config::{FileVersion, ListSource, Rule};
use crate::key::KeySpace;
use crate::refresh::Limits;
use crate::state::{Feed, LastList};
use crate::time::Millis;
use crate::whitelist::IdList;

pub struct List {
    /// In warming order.
    pub ids: Arc<IdList>,
    /// What it was read from, for people.
    pub name: String,
    /// Does not depend on the order of the ids, so two instances can compare lists.
    pub digest: u64,
    /// When its query ran, if in this process.
    pub queried_at: Millis,
    /// What it was read from and for. A list stands in for another only if this is the same.
    pub(super) origin: String,
    /// Its file's, when it was read.
    pub(super) file_version: Option<FileVersion>,
}

impl List {
    pub(super) fn new(rule: &Rule, space: &KeySpace, ids: &IdList, name: String, limits: Limits) -> Self {
        let digest = ids.iter().fold(0u64, |sum, id| sum.wrapping_add(xxhash_rust::xxh3::xxh3_64(id.as_bytes())));
        Self {
            ids: Arc::new(ids.in_warming_order(limits.batch, limits.rate)),
            name,
            digest,
            queried_at: 0,
            origin: origin(rule, space),
            file_version: None,
        }
    }

    pub fn fed(rule: &Rule, space: &KeySpace, feed: &Feed, limits: Limits) -> Self {
        Self::new(rule, space, &feed.ids, format!("feed version {} ({})", feed.version, feed.file), limits)
    }

    pub(super) fn stored<'a>(&'a self, rule: &'a str) -> LastList<'a> {
        LastList { rule, origin: &self.origin, ids: &self.ids }
    }
}

pub(super) fn origin(rule: &Rule, space: &KeySpace) -> String {
    let from = match &rule.list {
        ListSource::File(path) => format!(
            "{} {} {}",
            path.display(),
            rule.reading.columns.join(","),
            rule.reading.sheet.as_deref().unwrap_or("")
        ),
        ListSource::Query(list) => format!("{} {}", rule.cache.source, list.query.render(|sql, _| sql.push('?'))),
        _ => String::new(),
    };
    format!("{} {} {from}", space.template.text(), serde_json::json!(space.kinds))
}

pub(super) fn describe(rule: &Rule) -> String {
    match &rule.list {
        ListSource::File(path) => path.display().to_string(),
        ListSource::Query(_) => "ids_query".into(),
        _ => rule.place.file().display().to_string(),
    }
}
