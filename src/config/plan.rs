//! All schedule files together: names are shared across them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Cache, Document, Place, Rule, ScheduleFile, Settings};
use crate::problem::Problem;

#[derive(Default)]
pub struct Plan {
    pub documents: Vec<Arc<Document>>,
    pub caches: BTreeMap<String, Arc<Cache>>,
    pub rules: BTreeMap<String, Arc<Rule>>,
}

/// The schedule files in `folder`, without the hidden ones that editors leave.
pub fn schedule_paths(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        if name.ends_with(".toml") && !name.starts_with(['.', '~', '#']) {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

impl Plan {
    pub fn load(settings: &Settings) -> Result<Self, Problem> {
        let folder = &settings.schedules;
        let mut paths = schedule_paths(folder).map_err(|error| Problem::unreadable(folder, &error))?;
        paths.retain(|path| *path != settings.document.path);
        let plan = Self::parse(paths.iter().map(|path| Document::read(path)).collect::<Result<_, _>>()?, settings)?;
        if plan.caches.is_empty() {
            let remedy = "Add a *.toml file with a [cache] and a [keep] table; `keepwarm init` writes an example";
            return Err(Problem::new(folder, None, "no schedule file defines a cache", remedy));
        }
        Ok(plan)
    }

    pub fn parse(documents: Vec<Arc<Document>>, settings: &Settings) -> Result<Self, Problem> {
        let (mut plan, mut keeps) = (Self::default(), Vec::new());
        for document in &documents {
            // An empty file is what an editor leaves between truncating and writing, or on a full disk.
            if document.text.trim().is_empty() {
                return Err(Problem::new(&document.path, None, "the file is empty", "Finish it, or delete it"));
            }
            let file: ScheduleFile = document.parse()?;
            for (name, table) in file.cache {
                let place = Place::new(document, &["cache", &name]);
                plan.add_cache(Cache::check(name, table, place, settings)?)?;
            }
            keeps.extend(
                file.keep.into_iter().map(|(name, table)| (Place::new(document, &["keep", &name]), name, table)),
            );
        }
        for (place, name, table) in keeps {
            if let Some(first) = plan.rules.get(&name) {
                return Err(defined_twice(&place, &first.place));
            }
            let rule = Rule::check(name.clone(), table, place, &plan.caches, settings)?;
            plan.rules.insert(name, Arc::new(rule));
        }
        Ok(Self { documents, ..plan })
    }

    fn add_cache(&mut self, cache: Cache) -> Result<(), Problem> {
        if let Some(first) = self.caches.get(&cache.name) {
            return Err(defined_twice(&cache.place, &first.place));
        }
        if let Some(rival) = self.caches.values().find(|other| other.key.glob() == cache.key.glob()) {
            let cause = format!("cache {} writes the same keys", rival.name);
            return Err(cache.place.problem("key", cause, "Keep one cache; several rules can share it"));
        }
        self.caches.insert(cache.name.clone(), Arc::new(cache));
        Ok(())
    }

    pub fn rules_of<'a>(&'a self, cache: &'a str) -> impl Iterator<Item = &'a Arc<Rule>> {
        self.rules.values().filter(move |rule| rule.cache.name == cache)
    }
}

fn defined_twice(second: &Place, first: &Place) -> Problem {
    let cause = format!("{} already defines this name", first.file().display());
    second.problem("", cause, "Rename or remove one; names are shared across files")
}
