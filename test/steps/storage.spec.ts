import { crashTests } from './suite/crashes.js';
import { tableTests } from './suite/table.js';
import { unknownOutcomeTests } from './suite/unknown-outcomes.js';

describe('calls of unknown outcome, and refusals', unknownOutcomeTests);
describe('the table of steps', tableTests);
describe('crashes', crashTests);
