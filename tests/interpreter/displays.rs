//! IPython's and Plotly's ways to show things.

use std::path::Path;

use serde_json::json;
use stockade::{Interpreter, Limits};

use crate::{ok, policy, start, start_under, support, value};

/// An interpreter that can import the packages of this folder of scripts/install-toolchains.
pub async fn start_with(toolchain: &str) -> Option<Interpreter> {
    if !support::has_toolchain(toolchain) {
        return None;
    }
    let venv = Path::new(&std::env::var_os("STOCKADE_TOOLCHAINS").unwrap()).join(toolchain);
    let packages = std::fs::read_dir(venv.join("lib")).unwrap().next().unwrap().unwrap().path();
    let policy = policy(Limits::new())
        .read_at(packages.join("site-packages"), "/more-packages")
        .env("PYTHONPATH", "/more-packages");
    Some(start_under(&policy).await.1)
}

async fn assert_displays_work(python: &Interpreter) {
    let code = r"
from IPython.display import display, clear_output, HTML, Image, JSON, Markdown, Math
import IPython
open('a.png', 'wb').write(b'\x89PNG\r\n\x1a\n')
display(HTML('<b>'), Markdown('*a*'), Image('a.png'), Image(data=b'\xff\xd8\xff'), JSON({'a': 1}), Math('x'))
clear_output(wait=True)
IPython.display.display({'text/plain': 'raw', 'text/html': '<i>'}, raw=True)
display(1, display_id=True).update(2)
Image(url='a.png')";
    let out = ok(python, code).await;
    let text = |class: &str| format!("<IPython.core.display.{class} object>");
    let expected = json!([
        {"text": text("HTML"), "html": "<b>"},
        {"text": text("Markdown"), "markdown": "*a*"},
        {"text": text("Image"), "png": "iVBORw0KGgo="},
        {"text": text("Image"), "jpeg": "/9j/"},
        {"text": text("JSON"), "json": "{\"a\": 1}"},
        {"text": text("Math"), "latex": "$\\displaystyle x$"},
        {"text": "raw", "html": "<i>"},
        {"text": "1"},
        {"text": "2"},
    ]);
    assert_eq!(json!(out.displays), expected);
    assert_eq!((out.stdout.written(), out.stderr.written()), (0, 0), "{out:#?}");
    assert_eq!(out.value.unwrap().html.unwrap(), "<img src=\"a.png\"/>");
    assert_eq!(
        python.run("Image(filename='no.png')").await.unwrap().error.unwrap().name,
        "FileNotFoundError"
    );
}

/// Hides an IPython that this host may have.
const WITHOUT_IPYTHON: &str =
    "import os, sys\nsys.path[:] = [p for p in sys.path if not os.path.isdir(p + '/IPython')]";

#[tokio::test]
async fn ipythons_display_works_without_ipython() {
    let python = start(Limits::new()).await;
    ok(&python, WITHOUT_IPYTHON).await;
    let library = "exec(compile('import IPython', '/usr/lib/site-packages/library.py', 'exec'))";
    assert_eq!(python.run(library).await.unwrap().error.unwrap().name, "ModuleNotFoundError");
    assert_displays_work(&python).await;
    let error = python.run("from IPython.display import Audio").await.unwrap().error.unwrap();
    assert!(error.message.contains("%pip install ipython"), "{error:#?}");
    let installed = "!mkdir IPython; echo 'N = 1' > IPython/__init__.py\nimport IPython\nIPython.N";
    assert_eq!(value(&python, installed).await, "1");
}

#[tokio::test]
async fn matplotlib_and_pandas_work_beside_the_stand_in_for_ipython() {
    let Some(python) = start_with("science").await else { return };
    ok(&python, WITHOUT_IPYTHON).await;
    let code = "%matplotlib inline\nfrom IPython.display import display\nimport matplotlib.pyplot as plt, pandas\n\
                plt.plot([1, 2]); plt.show()\ndisplay(pandas.DataFrame({'price': [3]}))";
    let out = ok(&python, code).await;
    assert!(out.displays[0].png.is_some() && out.displays[1].html.is_some(), "{out:#?}");
}

#[tokio::test]
async fn ipythons_display_and_plotlys_show_work_with_the_real_libraries() {
    let Some(python) = start_with("notebook").await else { return };
    assert_displays_work(&python).await;
    assert_eq!(value(&python, "IPython.__file__").await, "'/more-packages/IPython/__init__.py'");
    let out = ok(&python, "IPython.display.display_html('<p>', raw=True)").await;
    assert_eq!(out.displays[0].html.as_deref(), Some("<p>"));

    let code = "import plotly.graph_objects as go, plotly.io\nfigure = go.Figure(go.Bar(x=['a'], y=[7]))\n\
                figure.show()\nplotly.io.show(figure.to_dict(), renderer='browser')\nfigure";
    let out = ok(&python, code).await;
    assert_eq!((out.displays.len(), out.stdout.written()), (2, 0));
    for shown in out.displays.into_iter().chain([out.value.unwrap()]) {
        let figure: serde_json::Value = serde_json::from_str(&shown.json.unwrap()).unwrap();
        assert_eq!(figure["data"][0]["y"], json!([7]));
        assert!(shown.html.is_some_and(|html| html.contains("Plotly.newPlot") && html.len() < 100_000));
    }
}
