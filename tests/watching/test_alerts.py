"""The alert rules and the dashboard's queries, as promtool runs them."""

import json

from tests.watching.chart import queries, tool

MODEL = 'namespace="ai",model="m"'


def test_promtool_accepts_the_rules_and_the_dashboards_queries(rules, dashboard, tmp_path):
    panels = [{"record": f"panel:{at}", "expr": query} for at, query in enumerate(queries(dashboard))]
    (tmp_path / "alerts.json").write_text(json.dumps(rules))
    (tmp_path / "panels.json").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": panels}]}))
    assert tool("promtool", "check", "rules", *tmp_path.iterdir()).stdout.count("SUCCESS") == 2


def condition(kind, status, reason="Some"):
    return f'condition{{{MODEL},condition="{kind}",status="{status}",reason="{reason}"}}'


# Series with a value for each minute, and the alerts that fire at minute 20.
STORIES = {
    "all is well": ({f"epoch{{{MODEL}}}": "1x20", condition("Ready", "True"): "1x20"}, []),
    "an outage": ({f"epoch{{{MODEL}}}": "1x15 0x5"}, ["ModelDown"]),
    "sleep": ({f"epoch{{{MODEL}}}": "1x15 0x5", f"scaled_to_zero{{{MODEL}}}": "0x15 1x5"}, []),
    "a short pause": ({f"epoch{{{MODEL}}}": "1x18 0 0"}, []),
    "a long first load, whose reason changes": (
        {
            f"epoch{{{MODEL}}}": "0x20",
            condition("Ready", "False", "ReadingModel"): "1x9 stale",
            condition("Ready", "False", "LoadingShards"): "_x10 1x10",
        },
        ["ModelNotReady"],
    ),
    "a refused spec": (
        {condition("Stalled", "True"): "1x20", f"turns_failed_total{{{MODEL}}}": "0+12x20"},
        ["ModelStalled"],
    ),
    "reconciles fail": ({f"turns_failed_total{{{MODEL}}}": "0+12x20"}, ["OperatorFailing"]),
    "a full queue": (
        {
            f"requests_running{{{MODEL}}}": "8x20",
            f"requests_waiting{{{MODEL}}}": "256x20",
            f'responses_total{{{MODEL},code="200"}}': "0+90x20",
            f'responses_total{{{MODEL},code="429"}}': "0+10x20",
        },
        ["QueueLong", "RequestsFailing"],
    ),
    "clients' own mistakes": ({f'responses_total{{{MODEL},code="400"}}': "0+10x20"}, []),
    "streams break": ({f'answers_total{{{MODEL},outcome="error"}}': "0+10x20"}, ["RequestsFailing"]),
    "a bad cable": ({f'link_delivery_ratio{{{MODEL},from="a",to="b"}}': "0.9x20"}, ["LinkLossy"]),
    "a node comes and goes": ({f'plan_changes_total{{{MODEL},cause="failure"}}': "0+1x20"}, ["PlanFlapping"]),
    "many edits": ({f'plan_changes_total{{{MODEL},cause="spec"}}': "0+1x20"}, []),
    "the operator is gone": ({"models": "1x5 stale"}, ["OperatorDown"]),
}


def test_alerts_fire_when_they_should_and_only_then(rules, tmp_path):
    tests = [
        {
            "name": name,
            "interval": "1m",
            "input_series": [
                {"series": f"shardwright_{key}", "values": values}
                for key, values in ({"models": "1x20"} | series).items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "20m",
                    "exp_samples": [{"labels": f'{{alertname="Shardwright{alert}"}}', "value": 1} for alert in firing],
                }
            ],
        }
        for name, (series, firing) in STORIES.items()
    ]
    (tmp_path / "alerts.json").write_text(json.dumps(rules))
    (tmp_path / "tests.json").write_text(json.dumps({"rule_files": ["alerts.json"], "tests": tests}))
    assert "SUCCESS" in tool("promtool", "test", "rules", tmp_path / "tests.json").stdout
