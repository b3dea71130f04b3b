//! Recognises a pattern's format from some of its values, and drafts a `[cache]` table for it.

use super::findings::Pattern;
use crate::key::Template;
use crate::time::{self, HOUR, MINUTE, Millis, SECOND};
use crate::value::{Family, Node, SPRING_NULL};

const MARKERS: [&[u8]; 5] = [SPRING_NULL, b"", b"*", b"null", b"NULL"];

/// The settings that reproduce a format.
#[derive(Default)]
struct Draft {
    label: String,
    lines: Vec<String>,
    /// None if no query can build the value.
    columns: Option<Vec<String>>,
}

/// The format's name and, if the keys look like a cache's, the table. `samples` are values, or a hash's fields.
pub fn cache_table(pattern: &Pattern, samples: &[Vec<u8>], source: &str) -> (String, Option<String>) {
    let (markers, values): (Vec<&[u8]>, Vec<&[u8]>) =
        samples.iter().map(Vec::as_slice).partition(|sample| MARKERS.contains(sample));
    let mut draft = Draft { label: pattern.kind.clone(), ..Draft::default() };
    match pattern.kind.as_str() {
        "string" => draft.string(values.get(values.len() / 2).copied().unwrap_or_default()),
        "hash" => draft.object(values.iter().map(|field| String::from_utf8_lossy(field).into_owned()).collect()),
        "list" | "set" => draft.columns = Some(vec!["item AS value".into()]),
        "zset" => draft.columns = Some(vec!["item AS member".into(), "score".into()]),
        _ => return (draft.label, None),
    }
    if pattern.kind != "string" {
        draft.set("format", &pattern.kind);
    }
    match markers.first().copied() {
        _ if draft.lines.iter().any(|line| line.starts_with("preset"))
            && markers.iter().all(|marker| *marker == SPRING_NULL) => {}
        Some(SPRING_NULL) => draft.lines.push(format!("null_marker = {{ hex = \"{}\" }}", hex::encode(SPRING_NULL))),
        Some(marker) => draft.set("null_marker", &String::from_utf8_lossy(marker)),
        None => draft.lines.push("null_marker = false  # or what the application stores for a missing row".into()),
    }
    // Copies of a hot key, `key#1`, belong to its cache.
    if pattern.template.ends_with("#{id2}") {
        return (draft.label, None);
    }
    let Ok(template) = Template::parse(&pattern.template) else { return (draft.label, None) };
    let words: Vec<&str> =
        template.prefix().split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let (table, ids) = (words.last().copied().unwrap_or("item"), template.names());
    let fetch = match &draft.columns {
        None => format!(
            "path = {}  # only the application can build these: use an HTTP source",
            quoted(&ids.iter().fold(format!("/{table}"), |path, id| format!("{path}/{{{id}}}")))
        ),
        Some(columns) => {
            let selected: Vec<&str> =
                ids.iter().filter(|id| !columns.contains(id)).chain(columns).map(String::as_str).collect();
            let condition = match ids {
                [] => String::new(),
                [id] => format!(" WHERE {id} IN (:ids)"),
                _ => format!(" WHERE ({}) IN (:ids)", ids.join(", ")),
            };
            let extra: Vec<&str> = ids.iter().filter(|id| !columns.contains(id)).map(String::as_str).collect();
            if !extra.is_empty() && !columns.iter().any(|column| column.contains(" AS ")) {
                draft.lines.push(format!("omit = {}", toml::Value::from(extra)));
            }
            format!("query = {}", quoted(&format!("SELECT {} FROM {table}{condition}", selected.join(", "))))
        }
    };
    let (name, ttl) =
        (if words.is_empty() { table.into() } else { words.join("-") }, time::human(round_ttl(pattern.longest_ttl_ms)));
    let text = format!(
        "[cache.{name}]\nsource = {}\nkey = {}\n{fetch}\nttl = \"{ttl}\"\n{}\n",
        quoted(source),
        quoted(&pattern.template),
        draft.lines.join("\n")
    );
    (draft.label, Some(text))
}

impl Draft {
    fn set(&mut self, setting: &str, text: &str) {
        self.lines.push(format!("{setting} = {}", quoted(text)));
    }

    fn string(&mut self, value: &[u8]) {
        let family = Family::of(value);
        self.label = family.to_string().trim_start_matches("a ").to_owned();
        match (family, Node::parse(value)) {
            (Family::JsonObject | Family::JsonArray, Some(node)) => self.json(&node),
            (Family::Text, _) => {
                self.set("format", "raw");
                self.columns = Some(vec!["body AS value".into()]);
            }
            _ => {}
        }
    }

    fn json(&mut self, node: &Node) {
        match node {
            Node::Object(fields)
                if fields.len() == 2
                    && let Some((data, expire)) = node
                        .field("data")
                        .zip(fields.iter().find(|(name, _)| name.to_lowercase().contains("expire"))) =>
            {
                self.lines.push(format!("logical_expiry = {{ data = \"data\", expire = {} }}", quoted(&expire.0)));
                self.json(data);
                self.label = "JSON with a logical expiry".into();
            }
            Node::Object(fields) => {
                if let Some(class) = node.field("@class").and_then(Node::string) {
                    self.label = "Spring JSON".into();
                    self.set("preset", "spring-json");
                    self.set("class", &class);
                }
                self.object(fields.iter().map(|(name, _)| name.clone()).filter(|name| name != "@class").collect());
            }
            Node::Array(items) => {
                self.set("format", "json-array");
                let items = if let [Node::Scalar(_), Node::Array(typed)] = &items[..] { typed } else { items };
                match items.first() {
                    Some(first @ Node::Object(_)) => self.json(first),
                    _ => self.columns = Some(vec!["name".into()]),
                }
            }
            Node::Scalar(_) => self.columns = Some(vec!["name".into()]),
        }
    }

    fn object(&mut self, fields: Vec<String>) {
        let has_preset = self.lines.iter().any(|line| line.starts_with("preset"));
        if fields.iter().all(|field| field.starts_with(char::is_uppercase)) {
            self.set("naming", "PascalCase");
        } else if fields.iter().any(|field| field.contains(char::is_uppercase)) && !has_preset {
            self.set("naming", "camelCase");
        }
        self.columns = Some(fields.iter().take(60).map(|field| column_of(field)).collect());
    }
}

fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// `salePrice` gives `sale_price`. Only letters, digits and `_` reach the SQL.
fn column_of(field: &str) -> String {
    let mut column = String::new();
    for (letter, previous) in field.chars().zip(std::iter::once('_').chain(field.chars())) {
        column.extend((letter.is_uppercase() && previous.is_lowercase()).then_some('_'));
        column.extend(if letter.is_alphanumeric() { letter } else { '_' }.to_lowercase());
    }
    column
}

/// The longest TTL seen is a little under the one that the application sets.
fn round_ttl(longest: Option<Millis>) -> Millis {
    let longest = longest.unwrap_or(10 * MINUTE).clamp(SECOND, 30 * 24 * HOUR);
    let unit = [HOUR, MINUTE].into_iter().find(|unit| longest >= unit * 9 / 10).unwrap_or(SECOND);
    (longest - unit / 20) / unit * unit + unit
}
