//! An operator's SQL, cut at its `:ids`, `:now` and `:since`, so that each database can bind them its own way.

use std::sync::LazyLock;

use regex::Regex;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Parameter {
    /// Stands for the whole of `IN (:ids)`.
    Ids,
    Now,
    Since,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Query {
    /// Each parameter with the text before it.
    pieces: Vec<(String, Parameter)>,
    tail: String,
}

/// Comments and quoted text come first, so that nothing inside them is taken for a parameter.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?xsi)
        (?<comment> --[^\n]* | /\*[^+!].*?\*/ | \#\s[^\n']*\n )
        | '(?:[^'\\]|\\[^']|\\'[^\s,)])*\\?' | "[^"]*" | `[^`]*` | \$\$.*?\$\$ | ::\w+
        | (?<ids> (?<not>\bNOT\s+)? \bIN \s*\(\s* :ids \s*\) )
        | \B:(?<name>[a-z_]+)\b
        | (?<limit> \bLIMIT\s+\d{1,9}\b | \bFETCH\s+(?:FIRST|NEXT)\b )
        | (?<end> ; ) | [()]"#;
    Regex::new(pattern).expect("a valid pattern")
});

impl Query {
    /// The error is a cause and a remedy.
    pub fn parse(sql: &str, allowed: &[Parameter]) -> Result<Self, (String, &'static str)> {
        let (mut pieces, mut text, mut position, mut ended) = (Vec::new(), String::new(), 0, None);
        // How far into parentheses the text has gone since :ids. A LIMIT there belongs to a subquery.
        let mut depth: Option<u32> = None;
        for token in TOKEN.captures_iter(sql) {
            let whole = token.get_match();
            text.push_str(&sql[position..whole.start()]);
            position = whole.end();
            let parameter = match token.name("name").map(|name| name.as_str().to_lowercase()).as_deref() {
                _ if token.name("not").is_some() => {
                    return Err(("NOT IN (:ids) reads every other row".into(), "Use IN (:ids)"));
                }
                _ if token.name("ids").is_some() => Parameter::Ids,
                _ if token.name("limit").is_some() && depth == Some(0) => {
                    let remedy = "Remove it; for each key's top rows, filter on ROW_NUMBER() OVER (PARTITION BY id ORDER BY ...)";
                    return Err((
                        "LIMIT would cut off a whole batch, so that rows which exist would look missing".into(),
                        remedy,
                    ));
                }
                Some("now") => Parameter::Now,
                Some("since") => Parameter::Since,
                Some("id" | "ids") => {
                    return Err(("one query reads a whole batch of ids".into(), "Write WHERE id IN (:ids)"));
                }
                Some(name) => return Err((format!("there is no parameter :{name}"), "Use :ids or :now")),
                None => {
                    depth = depth.map(|depth| {
                        (depth + u32::from(whole.as_str() == "(")).saturating_sub(u32::from(whole.as_str() == ")"))
                    });
                    match (token.name("comment"), token.name("end")) {
                        (None, None) => text.push_str(whole.as_str()),
                        (_, None) => text.push(' '),
                        _ => ended = ended.or(Some((pieces.len(), text.len()))),
                    }
                    continue;
                }
            };
            if !allowed.contains(&parameter) {
                return Err((format!("{} has no meaning in this query", whole.as_str()), "Remove it"));
            }
            depth = if parameter == Parameter::Ids { Some(0) } else { depth };
            pieces.push((std::mem::take(&mut text), parameter));
        }
        text.push_str(&sql[position..]);
        if ended.is_some_and(|(count, length)| count < pieces.len() || !text[length..].trim().is_empty()) {
            return Err(("it holds more than one statement".into(), "Keep one SELECT"));
        }
        let query = Self { pieces, tail: text };
        let start = query.render(|_, _| {}).trim_start_matches(|c: char| c.is_whitespace() || c == '(').to_lowercase();
        if !["select", "with", "values", "table", "/*"].iter().any(|verb| start.starts_with(verb)) {
            return Err(("it is not a SELECT".into(), "Start it with SELECT or WITH; keepwarm only reads"));
        }
        Ok(query)
    }

    /// A statement of keepwarm's own, with no parameters.
    pub fn plain(sql: &str) -> Self {
        Self { pieces: Vec::new(), tail: sql.to_owned() }
    }

    pub fn uses(&self, parameter: Parameter) -> bool {
        self.parameters().any(|used| used == parameter)
    }

    /// Each use of a parameter, in order.
    pub fn parameters(&self) -> impl Iterator<Item = Parameter> {
        self.pieces.iter().map(|piece| piece.1)
    }

    /// The SQL, with `write` supplying each parameter's place.
    pub fn render(&self, mut write: impl FnMut(&mut String, Parameter)) -> String {
        let mut sql = String::new();
        for (text, parameter) in &self.pieces {
            sql.push_str(text);
            write(&mut sql, *parameter);
        }
        sql + &self.tail
    }

    /// The same rows with only these columns. The databases then leave the others unread.
    pub fn narrowed(&self, quoted_columns: &[String]) -> Self {
        let mut query = self.clone();
        let first = query.pieces.first_mut().map_or(&mut query.tail, |piece| &mut piece.0);
        first.insert_str(0, &format!("SELECT {} FROM (", quoted_columns.join(", ")));
        query.tail.push_str("\n) AS kept");
        query
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn marked(sql: &str) -> Result<String, String> {
        let query = Query::parse(sql, &[Parameter::Ids, Parameter::Now]).map_err(|error| error.0)?;
        Ok(query.render(|sql, parameter| sql.push_str(&format!("<{parameter:?}>"))))
    }

    #[test]
    fn parameters_are_found_only_outside_quotes_and_comments() {
        let sql = r#"SELECT ':ids', 'it\'s :now', '\', "a:b", x::text, a[1:n] FROM t -- it's :x
WHERE id in ( :ids ) AND at<=:now; /* ; */"#;
        let expected = r#"SELECT ':ids', 'it\'s :now', '\', "a:b", x::text, a[1:n] FROM t  
WHERE id <Ids> AND at<=<Now>  "#;
        assert_eq!(marked(sql).unwrap(), expected);
    }

    #[test]
    fn a_limit_that_does_not_apply_to_the_batch_is_fine() {
        for sql in [
            "SELECT 1 LIMIT 10",
            "SELECT (SELECT 1 LIMIT 1) WHERE id IN (:ids) AND x = (SELECT 2 LIMIT 1) AND y = 'LIMIT 1'",
        ] {
            assert_eq!(marked(sql).unwrap(), sql.replace("IN (:ids)", "<Ids>"));
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (sql, cause) in [
            ("SELECT 1 WHERE id = :id", "whole batch"),
            ("SELECT 1 WHERE id NOT IN (:ids)", "NOT IN"),
            ("SELECT :sku", "no parameter :sku"),
            ("SELECT 1 WHERE id IN (:ids) ORDER BY f(x) limit 10", "LIMIT"),
            ("SELECT * FROM (SELECT 1 WHERE id IN (:ids)) t FETCH FIRST 1 ROW ONLY", "LIMIT"),
            ("SELECT :since", "no meaning"),
            ("SELECT 1; DROP TABLE t", "more than one"),
            ("DELETE FROM t WHERE id IN (:ids)", "not a SELECT"),
        ] {
            assert!(marked(sql).unwrap_err().contains(cause), "{sql}");
        }
    }
}
