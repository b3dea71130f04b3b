//! The real binary against real servers.

#[path = "../support/mod.rs"]
mod support;

mod budget;
mod files;
mod formats;
mod harmless;
mod hot_keys;
mod instances;
mod invalidation;
mod keeping;
mod manual;
mod operating;
mod promotions;
mod read_through;
mod redis_faults;
mod source_faults;
mod sql_values;
