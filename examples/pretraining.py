"""Self-supervised training: reconstruct masked values, then find similar and anomalous baskets."""

import numpy as np
import polars as pl

import relflow as rf

AISLES = {
    "baking": {"flour": 2, "sugar": 3, "yeast": 1, "butter": 4},
    "garden": {"spade": 25, "seeds": 3, "hose": 30, "gloves": 8},
    "office": {"paper": 6, "toner": 60, "pens": 4, "stapler": 12},
}
rng = np.random.default_rng(0)


def make_basket(number: int) -> dict:
    """Generated data: a basket comes from one aisle, at about the list prices. The model never reads `aisle`."""
    aisle = str(rng.choice(list(AISLES)))
    products = rng.choice(list(AISLES[aisle]), rng.integers(4, 8)).tolist()
    lines = [{"product": name, "price": round(AISLES[aisle][name] * rng.lognormal(0, 0.1), 2)} for name in products]
    return {"id": number, "aisle": aisle, "lines": lines}


train = [make_basket(number) for number in range(1500)]
new = [make_basket(number) for number in range(200)]
mask = rf.Mask(rate=0.25, reconstruct=True)
model = rf.Model.xs(lines=rf.Branch(product=rf.Category(mask=mask), price=rf.Number(mask=mask)))
model.fit(train, max_epochs=10)

vectors = np.stack(model.embed(new)["embedding"].to_numpy())
nearest = (vectors @ vectors.T - 2 * np.eye(len(new))).argmax(1)
aisles = np.array([record["aisle"] for record in new])
print(f"\nThe nearest basket comes from the same aisle for {(aisles[nearest] == aisles).mean():.0%} of new baskets.")

new[7]["lines"][1]["price"] *= 20
new[42]["lines"][2]["product"] = "toner" if aisles[42] != "office" else "hose"
print("Basket 7 was given a wrong price, and basket 42 a product from another aisle. The highest anomaly scores:")
scores = pl.DataFrame(model.surprise(new, retain="id"))
print(scores.select("id", pl.col("values").list.first()).unnest("values").sort("surprise", descending=True).head(5))
