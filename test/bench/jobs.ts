// Jobs for the load generator on routes other than the plain one. `rowsEach` is what one run saves.

export const WAIT_MS = 300;

export const READ_THEN_SLOW = { path: '/read-then-slow', waitMs: WAIT_MS };
export const REALISTIC = { path: '/realistic', rowsEach: 2 };
export const STEPS = { path: '/steps', rowsEach: 2 };
export const SLOW_STEPS = { ...STEPS, waitMs: WAIT_MS };
