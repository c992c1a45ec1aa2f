"""Secrets."""

import pytest
from e2b import SandboxException, Secret, SecretException, SecretNotFoundException

VALUE = "never-in-a-reply"


def rule(name):
    headers = {"Authorization": f"Bearer {Secret.fill(name)}"}
    return {"rules": {"api.example.test": [{"transform": {"headers": headers}}]}}


def test_a_secret_is_made_updated_paged_and_destroyed():
    first, second = (Secret.create(name, VALUE, {"team": name}) for name in ("first", "second"))
    with pytest.raises(SecretException, match="already exists"):
        Secret.create("first", "again")
    assert Secret.update("first", "new").version == first.version + 1
    assert Secret.get_info(first.secret_id).metadata == {"team": "first"}

    paginator = Secret.list(limit=1)
    assert [paginator.next_items()[0].name for _ in range(2)] == ["second", "first"]
    assert not paginator.has_next

    assert Secret.destroy("first")
    assert Secret.destroy(second.secret_id)
    assert not Secret.exists("first")
    with pytest.raises(SecretNotFoundException):
        Secret.update("first", "gone")


def test_a_rule_names_a_secret_by_its_placeholder_and_no_reply_holds_the_value(create, api):
    with pytest.raises(SandboxException, match="token"):
        create(network=rule("token"))
    secret = Secret.create("token", VALUE)
    assert secret.placeholder == Secret.get_info("token").placeholder == Secret.fill("token")
    assert Secret.get_info("token", include_placeholder=False).placeholder is None

    sandbox = create(network=rule("token"))
    assert sandbox.get_info().network["rules"] == rule("token")["rules"]
    for path in ("/secrets", "/secrets/token", f"/sandboxes/{sandbox.sandbox_id}"):
        assert VALUE not in api.get(path).raise_for_status().text
    Secret.destroy("token")


def test_a_randomized_placeholder_is_refused():
    with pytest.raises(SecretException, match="`randomizedPlaceholder` is not supported"):
        Secret.create("random", VALUE, randomized_placeholder=True)
