"""scikit-learn estimators, and scoring on Spark."""
