//! The conditions of a job's `where` steps, which are the only settings that an update may change.

use super::settings::Settings;
use super::stored_sql::StoredSql;

const WHERE: &str = "where ";

/// A `where` step whose condition is not what it was.
pub(crate) struct ChangedCondition {
    /// Its index among the job's steps.
    pub(crate) step: usize,
    /// `None` if the step is new.
    pub(crate) was: Option<String>,
    /// Whether `was` is shown without a secret, and so is not what the job tested.
    pub(crate) has_secret: bool,
}

impl Settings {
    /// All its `where` steps, in order. It has so many steps of other kinds.
    fn conditions(&self, other_steps: usize) -> Vec<StoredSql> {
        let mut conditions = self.steps.sql.clone();
        conditions.retain(is_condition);
        let last = other_steps + conditions.len();
        let stored = |sql| StoredSql::new(last, format!("{WHERE}{sql}"));
        conditions.extend(self.filter.as_ref().map(stored));
        conditions
    }

    pub(crate) fn without_conditions(&self) -> Self {
        let mut settings = self.clone();
        settings.filter = None;
        settings.steps.retain_sql(|step| !is_condition(step));
        settings
    }

    /// Of these stored settings' conditions, those that differ in `current`, which has so many
    /// `steps`. `None` if its filters stand in other places, but for a last one more or fewer.
    pub(crate) fn conditions_since(
        &self,
        current: &Self,
        steps: usize,
    ) -> Option<Vec<ChangedCondition>> {
        let other_steps = steps - current.conditions(0).len();
        let earlier = self.clone().with_filter_from(current);
        // A last filter is known in full only if it is the same as before.
        let is_last_hidden = self.filter_digest.is_some() && earlier.filter == self.filter;
        let [was, is] = [&earlier, current].map(|settings| settings.conditions(other_steps));
        let shared = was.len().min(is.len());
        let are_in_place = was.iter().zip(&is).all(|(was, is)| was.step == is.step)
            && was[shared..]
                .iter()
                .chain(&is[shared..])
                .all(|extra| extra.step == other_steps + shared);
        let change = |index: usize| ChangedCondition {
            step: was.get(index).or(is.get(index)).map_or(0, |stored| stored.step),
            was: was.get(index).map(|stored| stored.sql[WHERE.len()..].into()),
            has_secret: was.get(index).is_some_and(StoredSql::has_secret)
                || is_last_hidden && index + 1 == was.len(),
        };
        let changed = (0..was.len().max(is.len())).map(|index| (index, change(index)));
        let changed = changed.filter(|(index, _)| {
            was.get(*index) != is.get(*index) || is_last_hidden && index + 1 == was.len()
        });
        are_in_place.then(|| changed.map(|(_, change)| change).collect())
    }
}

fn is_condition(step: &StoredSql) -> bool {
    step.sql.starts_with(WHERE)
}
