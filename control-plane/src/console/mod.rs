//! The console: three files in the binary, which call the JSON API.

use axum::{Router, routing::get};
use http::header;

/// Scripts and styles come only from here, no text can become markup, and no other site can frame it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub fn routes() -> Router {
    let files = [
        ("/", "text/html; charset=utf-8", include_str!("index.html")),
        ("/console.css", "text/css; charset=utf-8", include_str!("console.css")),
        ("/console.js", "text/javascript; charset=utf-8", include_str!("console.js")),
    ];
    files.into_iter().fold(Router::new(), |router, (path, kind, content)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, content)))
    })
}
