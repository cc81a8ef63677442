"""A target on every transaction: a payment is anomalous only relative to the card's other payments."""

import numpy as np
import polars as pl

import relflow as rf

COUNTRIES = ["DE", "FR", "JP", "US"]
rng = np.random.default_rng(0)


def make_card(number: int) -> dict:
    """Generated data: fraud is well above the card's usual amount, and mostly away from its home country."""
    usual_amount, home_country, payments = rng.lognormal(3, 1.5), rng.choice(COUNTRIES), []
    for _ in range(rng.integers(6, 16)):
        fraud = bool(rng.random() < 0.08)
        country = rng.choice(COUNTRIES) if rng.random() < (0.8 if fraud else 0.1) else home_country
        amount = round(usual_amount * rng.lognormal(1.5 * fraud, 0.4), 2)
        payments.append({"amount": amount, "country": str(country), "fraud": fraud})
    return {"card_id": number, "payments": payments}


train, test = rf.split([make_card(number) for number in range(1500)])
model = rf.fit(train, target="payments.fraud", max_epochs=8)
model.test(test)

# Flat output has one row for each payment, with its position in the card's list.
scores = pl.DataFrame(model.predict(test, flat=True, retain="card_id"))
payments = pl.DataFrame(test).explode("payments").unnest("payments")
scores = scores.with_columns(payments["amount"], payments["country"], truth=payments["fraud"])
print(scores.sort("fraud_probability", descending=True).head(8))
