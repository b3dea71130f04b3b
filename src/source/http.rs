//! An HTTP service, for values that only the application can build. The body is the value.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, StatusCode, redirect};

use super::{Cell, Column, ColumnKind, Fault, IdColumn, RowSink, Shape, SourceError};
use crate::config::{MissingResponse, SourceSettings};
use crate::key::{Template, parts};
use crate::problem::Problem;
use crate::time;
use crate::value::MAX_VALUE_BYTES;

pub const ID_TYPE: &str = "url";
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

pub struct Service {
    client: Client,
    base: String,
    missing: Option<MissingResponse>,
}

/// The body as `value`, and then the key's parts.
pub fn shape(names: &[String]) -> Shape {
    let column = |name: &str, kind| Column { name: name.to_owned(), kind, scale: None };
    Shape {
        columns: [column("value", ColumnKind::Bytes)]
            .into_iter()
            .chain(names.iter().map(|name| column(name, ColumnKind::Text)))
            .collect(),
        ids: names.iter().map(|_| IdColumn { kind: ColumnKind::Text, sql_type: ID_TYPE.into() }).collect(),
    }
}

impl Service {
    pub fn new(base: String, settings: &SourceSettings) -> Result<Self, Problem> {
        let place = &settings.place;
        let host = base.split(['/', '?']).nth(2).unwrap_or_default();
        place.require(
            url::Url::parse(&base).is_ok() && !host.contains('{'),
            "url",
            "this is not a URL with a fixed host",
            "Write it like \"http://127.0.0.1:8080\"",
        )?;
        let mut headers = HeaderMap::new();
        for (name, secret) in &settings.headers {
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(secret.reveal()?).ok());
            let (name, mut value) = header.ok_or_else(|| {
                place.problem("headers", format!("{name:?} is not a valid header"), "Use one line of plain text")
            })?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        if let Some(missing) = &settings.missing {
            let distinct = missing.header.is_some()
                || missing.body.is_some()
                || ![200, 401, 403, 429, 500, 502, 503, 504].contains(&missing.status);
            place.require(
                distinct,
                "missing",
                "this status has another meaning",
                "Add the header or body that marks a missing row",
            )?;
        }
        // A redirect could carry the headers elsewhere, or cache a login page.
        let client = Client::builder()
            .default_headers(headers)
            .redirect(redirect::Policy::none())
            .no_proxy()
            .user_agent("keepwarm");
        let client = client.timeout(time::duration(settings.timeout)).build();
        let client =
            client.map_err(|error| place.problem("url", describe(error), "Install the system's CA certificates"))?;
        Ok(Self { client, base, missing: settings.missing.clone() })
    }

    pub fn template(&self, path: &str, key: &Template) -> Result<Template, String> {
        let separator = if path.is_empty() || path.starts_with(['/', '?', '&']) { "" } else { "/" };
        let base = if path.is_empty() { &self.base } else { self.base.trim_end_matches('/') };
        let url =
            Template::parse(&format!("{base}{separator}{path}")).map_err(|_| "the URL has a malformed placeholder")?;
        let differing = |a: &Template, b: &Template| a.names().iter().find(|name| !b.names().contains(name)).cloned();
        match differing(&url, key).or_else(|| differing(key, &url)) {
            Some(name) => Err(format!("{{{name}}} is in only one of the key and the URL")),
            None => Ok(url),
        }
    }

    pub async fn get(&self, path: &str, key: &Template, id: &str, sink: &mut dyn RowSink) -> Result<(), SourceError> {
        let (template, mut url) = (self.template(path, key).map_err(SourceError::invalid)?, String::new());
        template.expand(&mut url, |url, index| {
            let part = parts(id).zip(key.names()).find(|(_, name)| **name == template.names()[index]);
            url.extend(utf8_percent_encode(part.map_or("", |part| part.0), RESERVED));
        });
        let unavailable = |error| SourceError::new(Fault::Unavailable, describe(error));
        let mut response = self.client.get(url).send().await.map_err(unavailable)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(unavailable)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_VALUE_BYTES {
                return Err(SourceError::new(Fault::Data, "the value is larger than the limit of 16 MiB"));
            }
        }
        match response.status() {
            status
                if self
                    .missing
                    .as_ref()
                    .is_some_and(|missing| means_missing(missing, status, response.headers(), &body)) =>
            {
                Ok(())
            }
            StatusCode::OK => {
                sink.columns(shape(key.names()).columns)?;
                let id = parts(id).take(key.names().len()).map(|part| Cell::Text(part.into()));
                sink.row(&[Cell::Bytes(&body)].into_iter().chain(id).collect::<Vec<_>>())
            }
            StatusCode::NOT_FOUND => Err(SourceError::new(
                Fault::Rejected,
                "HTTP 404, and not the response that the source's `missing` setting names",
            )),
            status => Err(SourceError::new(Fault::Rejected, format!("HTTP {status}"))),
        }
    }
}

fn means_missing(missing: &MissingResponse, status: StatusCode, headers: &HeaderMap, body: &[u8]) -> bool {
    let has_header = |header: &String| match header.split_once(':') {
        Some((name, value)) => headers.get(name.trim()).is_some_and(|found| found == value.trim()),
        None => headers.contains_key(header.trim()),
    };
    let has_body = |text: &String| {
        if text.is_empty() { body.is_empty() } else { memchr::memmem::find(body, text.as_bytes()).is_some() }
    };
    status.as_u16() == missing.status
        && missing.header.as_ref().is_none_or(has_header)
        && missing.body.as_ref().is_none_or(has_body)
}

/// The whole chain of causes, without the URL, which may hold a secret.
fn describe(error: reqwest::Error) -> String {
    format!("{:#}", anyhow::Error::new(error.without_url()))
}
