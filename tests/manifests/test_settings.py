"""A Kueue Configuration, and the native Settings."""

import pytest
import yaml

from moorage.model.config import Settings, ShareRule, UsageSettings
from moorage.model.fleet import GPU
from tests.manifests.inputs import line_at, native, read, refusal

WHOLE = Settings(
    name="default",
    fair_sharing=True,
    share_rules=(ShareRule.INITIAL,),
    usage=UsageSettings(604_800_000, 60_000, {GPU: 1, "memory": 1e-12}),
    start_timeout_ms=600_000,
    recovery_timeout_ms=0,
    backoff_base_ms=10_000,
    backoff_max_ms=120_000,
    backoff_limit=0,
    failures_keep_age=True,
    keep_finished_ms=5_400_000,
)
WEIGHTS = {GPU: 1, "memory": 1e-12}


def configuration(version="v1beta2", **fields):
    return {"apiVersion": f"config.kueue.x-k8s.io/{version}", "kind": "Configuration"} | fields


def config_map(text):
    data = {"controller_manager_config.yaml": text}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "kueue-manager-config"}, "data": data}


def settings(manifest):
    [value] = read(manifest).config.settings
    return value


def whole(version, **on):
    requeuing = {"timestamp": "Creation", "backoffLimitCount": 0, "backoffBaseSeconds": 10, "backoffMaxSeconds": 120}
    readiness = {"timeout": "10m", "recoveryTimeout": "0s", "blockAdmission": False, "requeuingStrategy": requeuing}
    return configuration(
        version,
        fairSharing={"preemptionStrategies": ["LessThanInitialShare"]} | on,
        admissionFairSharing={"usageHalfLifeTime": "168h", "usageSamplingInterval": "1m", "resourceWeights": WEIGHTS},
        waitForPodsReady=readiness | on,
        objectRetentionPolicies={"workloads": {"afterFinished": "1h30m"}},
    )


@pytest.mark.parametrize(
    "manifest", [whole("v1beta2"), whole("v1beta1", enable=True), config_map(yaml.safe_dump(whole("v1beta2")))]
)
def test_every_form_of_a_configuration_gives_the_same_settings(manifest):
    bundle = read(manifest)
    assert (bundle.config.settings, bundle.warnings) == ((WHOLE,), ())


def test_native_settings_can_set_every_field():
    manifest = native(
        "Settings",
        "default",
        fairSharing=True,
        shareRules=["LessThanInitialShare"],
        usage={"halfLife": "168h", "sampling": "1m", "resourceWeights": WEIGHTS},
        startTimeout="10m",
        recoveryTimeout=0,
        backoffBase="10s",
        backoffMax="2m",
        backoffLimit=0,
        failuresKeepAge=True,
        stopTimeout="1m",
        keepFinished="1.5h",
    )
    value = settings(manifest)
    assert [field for field in value.__struct_fields__ if getattr(value, field) != getattr(WHOLE, field)] == [
        "stop_timeout_ms"
    ]
    assert value.stop_timeout_ms == 60_000


def test_what_is_left_out_keeps_its_default():
    assert settings(configuration()) == settings(native("Settings", "default")) == Settings("default")
    assert settings(configuration(waitForPodsReady={"timeout": "0s"})) == Settings("default")
    assert settings(configuration(fairSharing={})) == Settings("default", fair_sharing=True)


def test_v1beta1_has_its_own_defaults():
    bundle = read(configuration("v1beta1", waitForPodsReady={"enable": True}))
    assert bundle.config.settings[0].start_timeout_ms == 300_000
    assert [each.field for each in bundle.warnings] == ["waitForPodsReady.blockAdmission"]


def test_a_v1beta1_block_that_is_not_enabled_is_off_and_says_so():
    strategies = {"preemptionStrategies": ["LessThanInitialShare"]}
    bundle = read(configuration("v1beta1", fairSharing=strategies, waitForPodsReady={"enable": False, "timeout": "1m"}))
    assert bundle.config.settings == (Settings("default", start_timeout_ms=0),)
    assert [each.field for each in bundle.warnings] == ["fairSharing.preemptionStrategies", "waitForPodsReady.timeout"]


def test_each_field_that_has_no_effect_is_named():
    manifest = configuration(
        webhook={"port": 9443},
        manageJobsWithoutQueueName=True,
        resources={"excludeResourcePrefixes": ["example.com/"]},
        waitForPodsReady={"blockAdmission": True},
        objectRetentionPolicies={"workloads": {"afterDeactivatedByKueue": "0s"}},
    )
    assert {each.field for each in read(manifest).warnings} == {
        "webhook",
        "manageJobsWithoutQueueName",
        "resources.excludeResourcePrefixes",
        "waitForPodsReady.blockAdmission",
        "objectRetentionPolicies.workloads.afterDeactivatedByKueue",
    }


@pytest.mark.parametrize(
    ("text", "ms"), [("1h2m3.5s", 3_723_500), ("250ms", 250), (".5m", 30_000), ("1ns", 1), ("1500us", 2), ("0", 0)]
)
def test_durations_are_gos_and_round_up(text, ms):
    assert settings(native("Settings", "default", keepFinished=text)).keep_finished_ms == ms


@pytest.mark.parametrize(
    ("manifest", "line", "cause"),
    [
        (configuration(waitForPodsReady={"timeout": 300}), "timeout: 300", "not a duration"),
        (configuration(waitForPodsReady={"timeout": "-5m"}), "timeout: -5m", "negative"),
        (configuration(waitForPodsReady={"timeout": "999999h"}), "timeout: 999999h", "100 years"),
        (configuration(admissionFairSharing={"usageHalfLifeTime": "7d"}), "usageHalfLifeTime: 7d", "168h"),
        (configuration(admissionFairSharing={"resourceWeights": {"cpu": -1}}), "cpu: -1", "negative"),
        (configuration(fairsharing={}), "fairsharing: {}", 'Did you mean "fairSharing"?'),
        (
            configuration(
                fairSharing={"preemptionStrategies": ["LessThanInitialShare", "LessThanOrEqualToFinalShare"]}
            ),
            "preemptionStrategies:",
            "first",
        ),
        (native("Settings", "mine"), "name: mine", 'must be "default"'),
        (native("Settings", "default", stopTimeout="0s"), "stopTimeout: 0s", "some time"),
        (native("Settings", "default", usage={"sampling": "1m"}), "usage:", "missing"),
        (config_map(""), "controller_manager_config.yaml: ''", "Kueue's own"),
    ],
)
def test_bad_settings_are_refused_at_their_line(manifest, line, cause):
    error = refusal(read, manifest)
    assert line_at(error) == line
    assert cause in error.message


def test_a_fault_in_a_config_map_has_its_line_within_the_text():
    error = refusal(read, config_map(yaml.safe_dump(configuration(webhok={}))))
    assert 'ConfigMap "kueue-manager-config": controller_manager_config.yaml:3: Configuration: webhok' in str(error)


def test_a_configuration_and_settings_cannot_go_together():
    error = refusal(read, configuration(), native("Settings", "default"))
    assert 'Settings "default"' in error.subject
    assert "already given at in.yaml:1: Configuration" in error.message


def test_the_limits_on_kept_workloads_are_at_least_one():
    value = settings(native("Settings", "default", maxWaiting=20_000, maxFinished=5))
    assert (value.max_waiting, value.max_finished) == (20_000, 5)
    assert refusal(read, native("Settings", "default", maxWaiting=0)).field == "spec.maxWaiting"
