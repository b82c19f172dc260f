/** `npm run check:release` sets TEST_LONG. Without it, exhaustive tests run a few telling cases. */
export const IS_LONG = Boolean(process.env.TEST_LONG);

/** The cases of a table that only the long form runs. */
export const inLongForm = (...cases) => (IS_LONG ? cases : []);
