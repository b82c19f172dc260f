import Sequencer from '@jest/test-sequencer';

const LONGEST = /\/test\/(packaging|brokers|cluster)\//;

/** A fresh checkout has no timings, and a long file that starts last would run alone. */
export default class LongestFirst extends (Sequencer.default ?? Sequencer) {
  async sort(tests) {
    const isLong = ({ path }) => Number(LONGEST.test(path));
    return (await super.sort(tests)).sort((a, b) => isLong(b) - isLong(a));
  }
}
