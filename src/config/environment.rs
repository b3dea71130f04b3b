//! Environment variables that override `keepwarm.toml`.

use super::document::Document;
use super::settings_file::SettingsFile;
use crate::problem::Problem;

/// Applies `KEEPWARM_SOURCE__SHOP__URL` style variables.
pub(super) fn with_overrides(
    document: &Document,
    variables: impl Iterator<Item = (String, String)>,
) -> Result<SettingsFile, Problem> {
    // The config crate loses line numbers and rounds floats, so the file is first checked on its own.
    let file: SettingsFile = document.parse()?;
    let names: Vec<&String> = file.source.keys().chain(file.stats.keys()).collect();
    let mut layers =
        config::Config::builder().add_source(config::File::from_str(&document.text, config::FileFormat::Toml));
    let mut used = Vec::new();
    let refuse = |error: config::ConfigError, used: &[String]| {
        let cause = format!("{error}, after applying {}", used.join(", "));
        Problem::new(&document.path, None, cause, "Correct or unset that environment variable")
    };
    for (variable, value) in variables {
        let Some(setting) = variable.strip_prefix("KEEPWARM_").map(str::to_lowercase) else { continue };
        // Other KEEPWARM_ variables are not settings: the CLI reads some, and Kubernetes adds its own.
        if setting.contains("__") || ["name", "schedules", "state_dir", "log_format"].contains(&setting.as_str()) {
            let as_written = |part| {
                names
                    .iter()
                    .find(|name| name.to_lowercase().replace('-', "_") == part)
                    .map_or(part, |name| name.as_str())
            };
            let path: Vec<&str> = setting.split("__").map(as_written).collect();
            used.push(variable);
            layers = layers.set_override(path.join("."), value).map_err(|error| refuse(error, &used))?;
        }
    }
    layers.build().and_then(config::Config::try_deserialize).map_err(|error| refuse(error, &used))
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::sync::Arc;

    use super::*;
    use crate::config::Settings;

    fn parse(variables: &[(&str, &str)]) -> Result<Settings, Problem> {
        let text = "[redis]\nurl = 'redis://a'\n[source.Main-DB]\nrate = 5\nurl = 'sqlite:a'\n".into();
        let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
        Settings::parse(Arc::new(Document { path: "/etc/k/keepwarm.toml".into(), text }), variables)
    }

    #[test]
    fn variables_override_the_file() {
        let settings = parse(&[("KEEPWARM_SOURCE__MAIN_DB__RATE", "70"), ("KEEPWARM_PORT", "tcp://x")]).unwrap();
        assert_eq!(settings.sources["Main-DB"].rate, Some(70));
        assert_eq!(settings.state_dir, Path::new("/etc/k/state"));
    }

    #[test]
    fn a_bad_variable_is_named() {
        for (name, value) in [("KEEPWARM_SOURCE__MAIN_DB__RATE", "1.5"), ("KEEPWARM_REDIS__ULR", "redis://:s3cret@x")] {
            let message = parse(&[(name, value)]).err().unwrap().to_string();
            assert!(message.contains(name) && !message.contains("s3cret"), "{message}");
        }
    }
}
