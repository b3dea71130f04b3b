//! Who may ask: the holder of the token if there is one, and never a web page of another site.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use subtle::ConstantTimeEq;

use super::plain;
use crate::config::Http;
use crate::problem::Problem;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'";

pub struct Access {
    token: Option<String>,
}

impl Access {
    pub fn new(settings: &Http) -> Result<Self, Problem> {
        let token = settings.token.as_ref().map(|secret| secret.reveal()).transpose()?;
        settings.place.require(
            token.as_deref() != Some(""),
            "token",
            "it is empty",
            "Use a long random text, such as from `openssl rand -hex 24`",
        )?;
        Ok(Self { token })
    }

    fn refusal(&self, request: &Request) -> Option<Response> {
        let (path, header) =
            (request.uri().path(), |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or("?")));
        let host = header("host").unwrap_or("localhost");
        // Without a token, any other name could be a site's own, pointed at this machine to read the answers.
        if self.token.is_none() && !is_local(host) {
            return Some(plain(
                StatusCode::FORBIDDEN,
                "without a token, the Host must be localhost or a loopback address",
            ));
        }
        let is_link_to_page = path == "/" && header("sec-fetch-mode") == Some("navigate");
        let is_other_site =
            header("sec-fetch-site").is_some_and(|site| !["same-origin", "none"].contains(&site)) && !is_link_to_page;
        let is_other_origin =
            header("origin").is_some_and(|origin| origin.split_once("://").is_none_or(|(_, origin)| origin != host));
        if is_other_site || is_other_origin {
            return Some(plain(StatusCode::FORBIDDEN, "requests from other web pages are refused"));
        }
        let token = self.token.as_ref().filter(|_| !["/healthz", "/readyz"].contains(&path))?;
        let is_right =
            header("authorization").and_then(presented).is_some_and(|given| given.ct_eq(token.as_bytes()).into());
        let challenge = [(header::WWW_AUTHENTICATE, "Basic realm=\"keepwarm: any name, and the token as password\"")];
        (!is_right).then(|| {
            (challenge, plain(StatusCode::UNAUTHORIZED, "send the token as `Authorization: Bearer TOKEN`"))
                .into_response()
        })
    }
}

fn is_local(host: &str) -> bool {
    let is_loopback = |name: &str| {
        name.eq_ignore_ascii_case("localhost")
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    };
    host.parse::<Authority>().is_ok_and(|authority| is_loopback(authority.host()))
}

/// A browser can give the token only as a Basic password.
fn presented(authorization: &str) -> Option<Vec<u8>> {
    let (scheme, credentials) = authorization.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(credentials.trim().into());
    }
    let login = BASE64_STANDARD.decode(credentials.trim()).ok()?;
    Some(login[memchr::memchr(b':', &login)? + 1..].to_vec())
}

pub async fn check(State(access): State<Arc<Access>>, request: Request, next: Next) -> Response {
    let mut response = match access.refusal(&request) {
        Some(refusal) => refusal,
        None => next.run(request).await,
    };
    for (name, value) in [
        ("content-security-policy", POLICY),
        ("x-content-type-options", "nosniff"),
        ("cross-origin-resource-policy", "same-origin"),
        ("cache-control", "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
