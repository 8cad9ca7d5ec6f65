// What a person can do to a run. Each function gives a node, or null if there is nothing to offer.

export const actionsFor = (run) => null;
export const stepActions = (run, step) => null;
export const requirementActions = (run, requirement) => null;
