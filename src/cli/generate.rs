//! `keepwarm generate`: the files that are derived from the program's own types.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use schemars::generate::SchemaSettings;

use super::Arguments;
use crate::config::{ScheduleFile, SettingsFile};

#[derive(clap::Args)]
pub struct Generate {
    what: Artifact,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Artifact {
    Man,
    Bash,
    Zsh,
    Fish,
    /// For keepwarm.toml
    SettingsSchema,
    /// For schedule files
    ScheduleSchema,
}

impl Generate {
    pub fn text(self) -> Result<String> {
        let (mut command, mut out) = (Arguments::command(), Vec::new());
        // TOML editors understand draft 7.
        let schemas = SchemaSettings::draft07().into_generator();
        match self.what {
            Artifact::Man => man(command, &mut out)?,
            Artifact::Bash => clap_complete::generate(Shell::Bash, &mut command, "keepwarm", &mut out),
            Artifact::Zsh => clap_complete::generate(Shell::Zsh, &mut command, "keepwarm", &mut out),
            Artifact::Fish => clap_complete::generate(Shell::Fish, &mut command, "keepwarm", &mut out),
            Artifact::SettingsSchema => {
                serde_json::to_writer_pretty(&mut out, &schemas.into_root_schema_for::<SettingsFile>())?
            }
            Artifact::ScheduleSchema => {
                serde_json::to_writer_pretty(&mut out, &schemas.into_root_schema_for::<ScheduleFile>())?
            }
        }
        Ok(String::from_utf8(out)?.trim_end().to_owned() + "\n")
    }
}

/// One page, with each command's help in it.
fn man(command: clap::Command, out: &mut Vec<u8>) -> std::io::Result<()> {
    let page = clap_mangen::Man::new(command.clone());
    page.render_title(out)?;
    page.render_name_section(out)?;
    page.render_synopsis_section(out)?;
    page.render_options_section(out)?;
    out.extend(b".SH COMMANDS\n");
    for subcommand in command.get_subcommands() {
        let name = subcommand.get_name();
        let help =
            subcommand.clone().bin_name(format!("keepwarm {name}")).disable_help_flag(true).render_help().to_string();
        let lines: String =
            help.lines().map(|line| format!("\\&{}\n", line.replace('\\', "\\e").replace('-', "\\-"))).collect();
        out.extend(format!(".SS {name}\n.nf\n{lines}.fi\n").bytes());
    }
    page.render_extra_section(out)?;
    out.extend(b".SH FILES\n/etc/keepwarm/keepwarm.toml, /etc/keepwarm/schedules, /var/lib/keepwarm.\nThe manual is in /usr/share/doc/keepwarm.\n");
    Ok(())
}
