//! The playground: static files that need no key. The page is a client of the API like any other.

use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::response::Redirect;
use axum::routing::get;

use crate::service::Service;

/// Inline styles are for a guest's HTML and SVG, whose `srcdoc` frame inherits this policy. With no `frame-src`, that
/// frame cannot be navigated anywhere.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; \
    img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! scripts {
    ($($name:literal),*) => {
        [$((concat!("/playground/", $name, ".js"), "text/javascript", include_str!(concat!($name, ".js")))),*]
    };
}

pub(super) fn router(service: &Service) -> Router<Arc<Service>> {
    if !service.settings.http.playground {
        return Router::new();
    }
    let files = [
        ("/playground", "text/html", include_str!("index.html")),
        ("/playground/style.css", "text/css", include_str!("style.css")),
        ("/playground/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ];
    let scripts = scripts![
        "account", "api", "app", "cell", "display", "dom", "editor", "examples", "files", "format",
        "notebook", "output", "program", "report", "run", "tabs"
    ];
    let router = Router::new().route("/playground/", get(async || Redirect::temporary("../playground")));
    files.into_iter().chain(scripts).fold(router, |router, (path, media_type, content)| {
        let content_type = [(header::CONTENT_TYPE, format!("{media_type}; charset=utf-8"))];
        let headers = [
            (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::REFERRER_POLICY, "no-referrer"),
            // After an upgrade, a browser must not mix old files with new ones.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((content_type, headers, content)))
    })
}
