//! Formats an event as one line of text or JSON.
//!
//! Any message or field may quote a guest, so every string is escaped and shortened here and not by whoever
//! logs it. The formatters of tracing-subscriber bound nothing, and let a newline through.

use std::fmt::Debug;
use std::time::{Duration, SystemTime};

use clap::ValueEnum;
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use super::STATUS;
use crate::console::printable;

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Passes each event to `write` as a line, with the fields of the spans around it.
pub(super) struct LineLayer<W> {
    pub format: LogFormat,
    pub write: W,
}

/// The fields of a span or an event, in the order in which they were recorded.
#[derive(Default)]
struct Fields {
    message: String,
    others: Vec<(&'static str, Value)>,
}

impl<S, W> Layer<S> for LineLayer<W>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    W: Fn(String) + 'static,
{
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if let Some(span) = context.span(id) {
            let mut fields = Fields::default();
            attributes.record(&mut fields);
            span.extensions_mut().insert(fields);
        }
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(fields) = span.extensions_mut().get_mut::<Fields>()
        {
            values.record(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut fields = Fields::default();
        event.record(&mut fields);
        for span in context.event_scope(event).into_iter().flatten() {
            fields.others.extend(span.extensions().get::<Fields>().iter().flat_map(|it| it.others.clone()));
        }
        let (time, level) = (timestamp(SystemTime::now()), *event.metadata().level());
        (self.write)(match self.format {
            LogFormat::Text if event.metadata().target() == STATUS => fields.to_text(),
            LogFormat::Text => format!("{time} {level:5} {}", fields.to_text()),
            LogFormat::Json => fields.into_json(time, level),
        });
    }
}

impl Fields {
    fn to_text(&self) -> String {
        let others = self.others.iter().map(|(name, value)| match value {
            Value::String(text) if !text.is_empty() && !text.contains([' ', '"', '=']) => {
                format!(" {name}={text}")
            }
            quoted_or_number => format!(" {name}={quoted_or_number}"),
        });
        format!("stockade: {}{}\n", self.message, String::from_iter(others))
    }

    fn into_json(self, time: String, level: Level) -> String {
        let fixed = [("time", time), ("level", level.as_str().to_lowercase()), ("message", self.message)];
        let all = self.others.into_iter().chain(fixed.map(|(name, text)| (name, text.into())));
        format!("{}\n", Value::Object(Map::from_iter(all.map(|(name, value)| (name.into(), value)))))
    }
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => self.message = printable(value),
            name => self.others.push((name, printable(value).into())),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.others.push((field.name(), value.into()));
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.others.push((field.name(), value.into()));
    }
}

/// RFC 3339, in UTC. A guest can date a file to any year, and the format has room for 1970 to 9999.
pub fn timestamp(time: SystemTime) -> String {
    let last = SystemTime::UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_millis(time.clamp(SystemTime::UNIX_EPOCH, last)).to_string()
}

#[cfg(test)]
mod tests {
    use tracing_subscriber::layer::SubscriberExt;

    use super::*;

    /// The line for an event that has `text` as its message, as a field and as its span's field.
    fn line_with(text: &str, format: LogFormat) -> String {
        let (sender, lines) = std::sync::mpsc::channel();
        let layer = LineLayer { format, write: move |line| sender.send(line).unwrap() };
        tracing::subscriber::with_default(tracing_subscriber::registry().with(layer), || {
            tracing::error_span!("span", outer = text)
                .in_scope(|| tracing::warn!(inner = %text, count = 7_u64, "{text}"));
        });
        lines.try_recv().unwrap()
    }

    #[test]
    fn a_line_has_the_time_the_level_and_the_fields_of_the_event_and_its_span() {
        let text = line_with("a b", LogFormat::Text);
        let (time, rest) = text.split_once(' ').unwrap();
        humantime::parse_rfc3339(time).unwrap();
        assert_eq!(rest, "WARN  stockade: a b inner=\"a b\" count=7 outer=\"a b\"\n");

        let mut json: Value = serde_json::from_str(&line_with("a b", LogFormat::Json)).unwrap();
        humantime::parse_rfc3339(json["time"].take().as_str().unwrap()).unwrap();
        let expected = serde_json::json!({
            "time": null, "level": "warn", "message": "a b", "inner": "a b", "count": 7, "outer": "a b",
        });
        assert_eq!(json, expected);
    }

    #[test]
    fn a_guests_text_is_escaped_and_bounded_in_every_place() {
        let text = "é\n\r\x1b[2J\u{9b}\u{202e}\"".repeat(10_000);
        for format in [LogFormat::Text, LogFormat::Json] {
            let line = line_with(&text, format);
            let is_unsafe = |found: char| found.is_control() || found == '\u{202e}';
            assert!(!line.strip_suffix('\n').unwrap().contains(is_unsafe), "{line}");
            assert!(line.contains("u{1b}[2J") && line.len() < 10_000, "{line}");
        }
    }
}
