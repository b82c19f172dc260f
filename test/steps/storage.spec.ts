import { crashTests } from './suite/crashes.js';
import { tableTests } from './suite/table.js';

describe('the table of steps', tableTests);
describe('crashes', crashTests);
