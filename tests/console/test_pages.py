"""Every page in a real browser, against a real server that needs tokens."""

import re
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from moorage.client import Client
from moorage.model.admission import Observation, ObservationKind
from moorage.model.config import Booking, Budget, BudgetChange, Config, Drain, Flavor, ScheduledBudget, ref_of
from moorage.model.fleet import HOSTNAME
from moorage_console.fleet import MOST_TILES
from tests.console.lab import ODD, fill
from tests.console.steps import budget_of, row, sign_in
from tests.support.budget_builders import work
from tests.support.builders import jobs, nodes, team
from tests.support.commands import background, eventually, moorage_up, refusal, succeed
from tests.support.secrets import Secrets
from tests.support.traces import HEADER

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("up")
    secrets = Secrets(folder / "secrets")
    tokens = {"admin": secrets.admin, "may": secrets.grant("may", "manager"), "vic": secrets.grant("vic", "viewer")}
    with (
        moorage_up(folder, "--data", folder, "--access", secrets.access) as up,
        Client(up.grpc, token=secrets.admin) as client,
    ):
        up.tokens, up.client = tokens, client
        fill(client)
        yield up


def test_signing_in_leads_to_the_page_that_was_asked_for_and_signing_out_ends_it(page, up):
    assert page.goto(f"{up.http}/queue?show=running").status == 401
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not known here")
    page.get_by_label("Token").fill(up.tokens["vic"])
    page.keyboard.press("Enter")
    expect(row(page, "default/big")).to_contain_text("funded, protected until")
    assert page.evaluate("document.cookie") == ""
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert up.tokens["vic"] not in up.log.read_text()


def test_the_overview_says_where_the_gpus_are_why_work_waits_and_what_has_no_data(page, up):
    eventually(up.client.samples)
    sign_in(page, up)
    expect(row(page, "Held")).to_contain_text("49")
    expect(row(page, "Cordoned")).to_contain_text("8")
    expect(page.get_by_role("region", name="Availability")).to_contain_text("86%")
    expect(page.get_by_role("img", name="Occupancy over time")).to_be_visible()
    expect(page.get_by_role("region", name="Utilisation")).to_contain_text(re.compile("No data.*--prometheus", re.S))
    page.get_by_role("link", name="30d").click()
    page.get_by_role("link", name="No room now").click()
    expect(page.locator("tbody .lead")).to_have_text(["default/hero", "default/sweep"])


def test_the_fleet_marks_nodes_and_drills_down_to_the_work_on_one(page, up):
    sign_in(page, up, path="/fleet")
    expect(page.get_by_role("region", name="Legend")).to_contain_text(re.compile(r"speech 32\s+vision 16"))
    # Depending on when the hero arrived, the evicted sweep may have two more nodes reserved.
    marked = [each.get_attribute("title").partition(":")[0] for each in page.locator(".tile.reserved").all()]
    hero, sweep = (up.client.workload(uid).status.reservation for uid in ("hero", "sweep"))
    assert len(hero.nodes) == 4
    assert set(hero.nodes) <= set(marked) <= {*hero.nodes, *(sweep.nodes if sweep else ())}
    expect(page.locator(".tile.draining")).to_have_attribute("title", re.compile("^n5: vision 8.*draining"))
    page.get_by_role("link", name="vision", exact=True).click()
    expect(page.get_by_role("region", name="Legend")).to_contain_text(re.compile(r"detect 16\s+Others 33"))
    page.get_by_role("link", name="By state").click()
    page.get_by_role("link", name="b1", exact=True).click()
    expect(page.get_by_role("region", name="Legend")).to_contain_text(re.compile(r"Held 16\s+Cordoned 8"))
    page.get_by_role("link", name="s0", exact=True).click()
    page.locator(".domains").get_by_role("link", name="n5", exact=True).click()
    expect(page.get_by_role("navigation", name="Path")).to_have_text("Fleet / b1 / s0 /")
    expect(page.get_by_role("main")).to_contain_text(re.compile("drained by admin.*default/train", re.S))


def test_the_queue_has_promises_in_local_time_filters_and_updates_by_itself(page, up):
    sign_in(page, up, path="/queue")
    promised_s = up.client.workload("hero").status.reservation.promised_at_ms // 1000 + 9 * 3600
    expect(row(page, "default/hero")).to_contain_text(
        re.compile(f"Promised by .*{promised_s // 3600 % 24:02}:{promised_s // 60 % 60:02}")
    )
    expect(row(page, "default/sweep")).to_contain_text(re.compile("No room now.*Evicted 1 time", re.S))
    page.get_by_label("Queue").select_option("Queue/vision")
    expect(page.locator("tbody .lead")).to_have_text(["default/hero"])
    up.client.submit([work("late", "1x9", "detect")])
    expect(row(page, "default/late")).to_contain_text("Never fits")
    up.client.cancel("late")
    expect(page.locator("tbody .lead")).to_have_text(["default/hero"])
    page.get_by_label("Person").fill("bob")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="No workload matches")).to_be_visible()


def test_the_calendar_draws_each_kind_drills_down_and_leads_to_workloads(page, up):
    start_ms = up.client.workload("hero").status.submitted_at_ms + 40 * 3_600_000
    booking = Booking(ODD, "Queue/speech", 1, start_at_ms=start_ms, end_at_ms=start_ms + 3_600_000)
    window = Drain("window", ("off",), at_ms=start_ms, until_ms=start_ms + 3_600_000, reason=ODD)
    up.client.apply(config=Config.of([booking, window]))
    sign_in(page, up, path="/calendar")
    chart = page.get_by_role("region", name="Nodes against time")
    expect(chart.get_by_role("link", name="Protected: default/big")).to_have_count(4)
    expect(chart.get_by_role("link", name="Booked:")).to_have_count(0)
    expect(row(page, "Booked")).to_contain_text(ODD)
    page.get_by_role("link", name="3d").click()
    for name in f"Booked: {ODD}", f"Drained: drained by admin ({ODD})":
        expect(chart.get_by_role("link", name=name)).to_have_count(1)
    assert page.locator("main img").count() == 0
    up.client.apply(removed_config=map(ref_of, (booking, window)))
    chart.get_by_role("link", name="b0 / s1").click()
    expect(chart.get_by_role("group")).to_have_text([re.compile("n2"), re.compile("n3")])
    expect(page.get_by_role("link", name="3d")).to_have_attribute("aria-current", "true")
    chart.get_by_role("link", name="Reserved (promised): default/hero").first.click()
    expect(page.get_by_role("region", name="Now")).to_contain_text("It is promised a start by")


def test_a_forecast_is_in_the_line_and_on_the_workloads_page_and_is_not_called_a_promise(page, up):
    up.client.submit([work("patient", "1x8", "speech")])
    eventually(lambda: up.client.workload("patient").status.forecast)
    sign_in(page, up, path="/queue")
    expect(page.get_by_role("region", name="Forecast score")).to_be_visible()
    expect(row(page, "default/patient")).to_contain_text(re.compile(r"(Expected .*likely by|Promised by)", re.S))
    page.get_by_role("link", name="default/patient").click()
    expect(page.get_by_role("region", name="Now")).to_contain_text(
        re.compile("expected to start at.*not a promise", re.S)
    )
    up.client.cancel("patient")


def test_a_workload_tells_who_evicted_it_and_leads_to_that_ones_ranks(page, up):
    sign_in(page, up)
    page.get_by_label("Search").fill("SWEEP")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="default/sweep").click()
    expect(page.get_by_role("list", name="Story")).to_contain_text(
        re.compile("Submitted.*Got its nodes.*Back in line", re.S)
    )
    attempts = page.get_by_role("region", name="Attempts")
    expect(attempts).to_contain_text("which has used less of its budget")
    attempts.get_by_role("link", name="default/train").click()
    nodes = up.client.workload("train").status.assignments[0].nodes
    ranks = [re.compile(rf"{rank}\s+{node}\s+b1\s*s0") for rank, node in enumerate(nodes)]
    expect(page.get_by_role("region", name="Ranks").locator("tbody tr")).to_have_text(ranks)
    assert page.goto(f"{up.http}/workload?uid=none").status == 404


def test_a_manager_sees_the_effect_of_a_budget_change_before_saving_it(page, up):
    sign_in(page, up, "may", "/budgets")
    expect(row(page, "speech")).to_contain_text("30%")
    expect(page.get_by_role("link", name="Move shares")).to_have_count(1)
    page.get_by_role("link", name="Move shares in vision").click()
    for typed, complaint in (("lots", "is not a budget"), ("101%", "above 100%")):
        page.get_by_label("detect").fill(typed)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(complaint)
        expect(page.get_by_label("detect")).to_have_value(typed)
    page.get_by_label("detect").fill("3")
    page.get_by_label("Undo after").fill("2d")
    page.keyboard.press("Enter")
    expect(row(page, "track")).to_contain_text("50% → 25%")
    expect(page.get_by_role("region", name="Effect")).to_contain_text("No workload would start or stop")
    page.get_by_label("detect").fill("4")
    expect(page.get_by_role("button", name="Save")).to_have_count(0)
    page.keyboard.press("Enter")
    expect(row(page, "track")).to_contain_text("50% → 20%")
    assert budget_of(up, "detect").budget == Budget(weight=1)

    page.get_by_role("button", name="Save").click()
    expect(row(page, "detect")).to_contain_text(re.compile(r"weight 4\s+set by may until"))
    assert [budget_of(up, name).share for name in ("vision", "track")] == pytest.approx([0.6, 0.12])
    assert page.goto(f"{up.http}/shares?queue=Queue/lab").status == 403


def test_a_save_over_anothers_change_is_a_conflict_that_shows_it_and_keeps_what_was_typed(page, up):
    sign_in(page, up, "may", "/shares?queue=Queue/vision")
    page.get_by_label("detect").fill("5")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Save")).to_have_count(1)
    up.client.apply(config=Config.of([BudgetChange("Queue/track", Budget(weight=2))]))
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("alert")).to_contain_text("changed track from 1 to 2")
    assert [page.get_by_label(name).input_value() for name in ("detect", "track")] == ["5", "2"]
    assert budget_of(up, "detect").budget == Budget(weight=4)
    page.get_by_role("button", name="Preview").click()
    page.get_by_role("button", name="Save").click()
    expect(row(page, "detect")).to_contain_text("weight 5")
    assert budget_of(up, "track").budget == Budget(weight=2)


def test_the_budgets_page_lists_scheduled_changes(page, up):
    at_ms = 32_000_000_000_000
    change = BudgetChange("Queue/speech", scheduled=(ScheduledBudget(at_ms, Budget(percent=25)),), only_scheduled=True)
    up.client.apply(config=Config.of([change]))
    sign_in(page, up, path="/budgets")
    expect(page.locator("#scheduled")).to_contain_text(re.compile(r"speech\s+25%.*no end\s+admin", re.DOTALL))
    up.client.apply(config=Config.of([BudgetChange(change.name, only_scheduled=True, cancelled_starts_ms=(at_ms,))]))


def test_the_preview_names_the_work_that_a_change_would_evict(page, up):
    up.client.cancel("hero")
    up.client.submit([work("exposed", "2x8", "track", min_runtime_ms=1)])
    up.client.cancel("train")
    eventually(lambda: up.client.workload("exposed").status.attempt and up.client.workload("sweep").status.wait)
    sign_in(page, up, "admin", "/shares?queue=Queue/lab")
    page.get_by_label("vision").fill("0%")
    page.keyboard.press("Enter")
    effect = page.get_by_role("region", name="Effect")
    expect(effect).to_contain_text(re.compile(r"Stops\s+default/exposed"))
    expect(effect).to_contain_text(re.compile(r"Starts\s+default/sweep"))
    assert up.client.workload("exposed").status.state.holds_nodes


def test_another_site_cannot_change_a_budget_through_a_signed_in_browser(page, up):
    sign_in(page, up, "admin")
    # Another port of the same host is the same site, so the browser does send the cookie.
    fields = {"queue": "Queue/lab", "was:Queue/speech": "30%", "budget:Queue/speech": "1%", "save": "1"}
    inputs = "".join(f'<input name="{name}" value="{value}">' for name, value in fields.items())
    form = f'<form method="post" action="{up.http}/shares">{inputs}<button>Win</button></form>'
    page.route("http://127.0.0.1:1024/", lambda route: route.fulfill(content_type="text/html", body=form))
    page.goto("http://127.0.0.1:1024/")
    page.get_by_role("button").click()
    expect(page.get_by_role("alert")).to_contain_text("Another site")
    assert budget_of(up, "speech").budget == Budget(percent=30)


@pytest.mark.parametrize(("width", "scheme"), [(1360, "light"), (380, "dark")])
def test_names_stay_text_and_no_page_is_wider_than_its_window(page, up, width, scheme):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    sign_in(page, up, "admin")
    asked = {"workload": {"uid": ODD}, "fleet": {"node": ODD}, "shares": {"queue": "Queue/lab"}}
    asked |= {"queue": {"show": "all", "text": ODD}, "budgets": {}, "calendar": {}}
    asked |= {"search": {"text": ODD}, "work": {"person": ODD}, "act": {"do": "cancel", "uid": ODD}, "book": {}}
    asked |= {"drain": {"nodes": ODD, "reason": ODD, "preview": 1}}
    for path in ("fleet", *(f"{name}?{urlencode(query)}" for name, query in asked.items())):
        assert page.goto(f"{up.http}/{path}").status == 200
        expect(page.get_by_role("main")).to_contain_text(ODD)
        assert page.evaluate(
            "[document.querySelectorAll('main img').length, document.documentElement.scrollWidth]"
        ) == [0, width]


def test_a_long_line_and_a_wide_level_come_in_pages(page, up):
    up.client.apply(nodes=nodes(MOST_TILES + 1, "cpu", gpus=0, block="wide"))
    up.client.submit(work(f"many-{number}", queue="speech", held=True) for number in range(101))
    sign_in(page, up, path="/queue?text=many")
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("tbody .lead")).to_have_text(["default/many-100"])
    page.get_by_role("link", name="Previous page").click()
    expect(page.locator("tbody .lead")).to_have_count(100)
    page.goto(f"{up.http}/fleet?path=wide&path=s1")
    expect(page.locator(".tile")).to_have_count(MOST_TILES)
    page.locator("text=Next page").click()
    expect(page.locator(".domain h3")).to_have_text([f"cpu{MOST_TILES + 1}"])
    page.locator("text=Previous page").click()
    expect(page.locator(".tile")).to_have_count(MOST_TILES)


def test_a_console_of_its_own_says_what_to_do_when_all_is_empty_or_away(page, tmp_path, database_url):
    with (
        moorage_up(tmp_path, "--database", database_url) as up,
        background(
            tmp_path / "log", "serve", "console", "--http=127.0.0.1:0", "--admission", up.grpc, "--ledger", up.grpc
        ) as console,
    ):
        page.goto(console.ready().http)
        for name, advice in (
            ("Overview", "--kubeconfig"),
            ("Fleet", "moorage apply"),
            ("Calendar", "moorage apply"),
            ("Budgets", "moorage budget set"),
            ("Queue", "moorage submit"),
        ):
            page.get_by_role("link", name=name, exact=True).click()
            expect(page.get_by_role("main")).to_contain_text(advice)
        up.process.terminate()
        expect(page.get_by_role("status")).to_contain_text("cannot be reached")
        assert page.reload().status == 503
        up.process.wait()
        with moorage_up(tmp_path, "--database", database_url, f"--listen={up.grpc}"):
            expect(page.get_by_role("heading", name="Nothing is waiting")).to_be_visible()


def test_a_quarantine_shows_in_the_console_the_commands_and_the_metrics_until_it_is_lifted(
    page, tmp_path, database_url
):
    with moorage_up(tmp_path, "--database", database_url) as up, Client(up.grpc) as client:

        def run(*args):
            return succeed(*args, "--server", up.grpc)

        client.apply(config=Config.of([Flavor("any"), *team("a")]), nodes=nodes(2))
        uids = [each.uid for each in client.submit(jobs(3, size="1x1", select={HOSTNAME: "n1"}))]
        eventually(lambda: all(client.workload(uid).status.attempt for uid in uids))
        client.report(Observation(uid, kind=ObservationKind.POD_REJECTED, nodes=("n1",), message=ODD) for uid in uids)
        assert re.search(r"n1 +Ready,Quarantined .* 3\n", run("get", "nodes"))
        assert re.search(
            r"3 pods of 3 workloads.*moorage unquarantine n1.*default/a1", run("describe", "node", "n1"), re.S
        )
        assert "QUARANTINED" in run("get", "history", "n1")
        assert "moorage_admission_quarantined_nodes 1.0" in page.request.get(f"{up.http}/metrics").text()
        page.goto(f"{up.http}/fleet?by=state")
        expect(page.get_by_role("region", name="Legend")).to_contain_text(
            re.compile(r"Quarantined 5\s+In quarantine 1")
        )
        page.locator(".tile.quarantined").click()
        expect(page.get_by_role("main")).to_contain_text(re.compile(f"It is in quarantine.*{re.escape(ODD)}", re.S))
        assert 'there is no node "n9"' in refusal("unquarantine", "n1", "n9", "--server", up.grpc, code=1)
        assert run("unquarantine", "n1", "n2") == "Node/n1 is out of quarantine\nNode/n2 was not in quarantine\n"
        assert "Quarantined" not in run("get", "nodes")


def test_a_simulations_report_is_one_file_with_the_same_charts(page, tmp_path):
    (tmp_path / "trace.csv").write_text(f"{HEADER}\na,<b>bold</b>,0,3600,1,4\nb,speech,60,3600,1,8\n")
    succeed(
        "simulate",
        "--trace",
        tmp_path / "trace.csv",
        "--nodes=1",
        "--against-policy=fifo",
        "--report",
        tmp_path / "r.html",
    )
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "r.html").as_uri())
    expect(page.get_by_role("img", name="Occupancy over time").locator(".stroke")).to_have_count(2)
    expect(page.get_by_role("region", name="Utilisation")).to_contain_text("No data")
    expect(row(page, "<b>bold</b>")).to_have_count(1)
    assert requests == [(tmp_path / "r.html").as_uri()]
