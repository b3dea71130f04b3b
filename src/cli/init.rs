//! `keepwarm init`

use std::fmt;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::cache::Redis;
use crate::config::{Document, Settings};
use crate::ops::Answer;
use crate::problem::Problem;
use crate::source::Source;

/// The package's own files, so that there is one starting configuration.
const SETTINGS: &str = include_str!("../../systemd/keepwarm.toml");
const SCHEDULE: &str = include_str!("../../schedules/products.toml");
const WHITELIST: &str = include_str!("../../schedules/bestsellers.csv");
const REDIS_URL: &str = "redis://127.0.0.1:6379";
const SOURCE_URL: &str = "mysql://warm:password@127.0.0.1/shop";

#[derive(clap::Args)]
pub struct Init {
    /// The folder to write to
    #[arg(default_value = ".")]
    folder: PathBuf,
    /// The application's Redis
    #[arg(long, value_name = "URL", default_value = REDIS_URL)]
    redis: String,
    /// The database: mysql://, postgres:// or sqlite:
    #[arg(long, value_name = "URL", default_value = SOURCE_URL)]
    source: String,
}

#[derive(Serialize)]
struct Written {
    files: Vec<PathBuf>,
}

impl Init {
    pub fn run(self) -> Result<Answer> {
        let quoted = |text: &str| toml::Value::from(text).to_string();
        let settings = SETTINGS
            .replace("/var/lib/keepwarm", "state")
            .replacen(&quoted(REDIS_URL), &quoted(&self.redis), 1)
            .replacen(&quoted(SOURCE_URL), &quoted(&self.source), 1);
        validate(&settings)
            .map_err(|problem| anyhow::anyhow!("{}. {}. Nothing was written.", problem.cause, problem.remedy))?;
        // The settings may hold passwords.
        let files = [
            ("keepwarm.toml", settings.as_str(), 0o640),
            ("schedules/products.toml", SCHEDULE, 0o644),
            ("schedules/bestsellers.csv", WHITELIST, 0o644),
        ];
        let files = files.map(|(name, text, mode)| (self.folder.join(name), text, mode));
        for (path, ..) in &files {
            ensure!(
                path.symlink_metadata().is_err(),
                "{} already exists, and nothing was written. Name another folder",
                path.display()
            );
        }
        std::fs::create_dir_all(self.folder.join("schedules"))
            .with_context(|| format!("cannot write to {}", self.folder.display()))?;
        for (path, text, mode) in &files {
            let file = std::fs::File::options().write(true).create_new(true).mode(*mode).open(path);
            file.and_then(|mut file| file.write_all(text.as_bytes()))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(Answer::new(&Written { files: files.map(|(path, ..)| path).into() }, true))
    }
}

fn validate(text: &str) -> Result<(), Problem> {
    let settings =
        Settings::parse(Arc::new(Document { path: "keepwarm.toml".into(), text: text.into() }), std::iter::empty())?;
    Redis::new(&settings.redis)?;
    settings.sources.values().try_for_each(|source| Source::new(source).map(drop))
}

impl fmt::Display for Written {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let purposes = [
            "where Redis and the database are",
            "the key, the query and the TTL: make them the application's",
            "the ids to keep, hottest first",
        ];
        self.files
            .iter()
            .zip(purposes)
            .try_for_each(|(path, purpose)| writeln!(f, "Wrote {}: {purpose}.", path.display()))?;
        writeln!(f, "\nEdit them, and then run, in that folder:")?;
        writeln!(f, "  keepwarm doctor   suggests a [cache] table from what Redis holds")?;
        writeln!(f, "  keepwarm check    tries the connections and the query")?;
        writeln!(f, "  keepwarm diff     compares with the application's own values, and writes nothing")?;
        writeln!(f, "  keepwarm run      keeps the keys warm")
    }
}
