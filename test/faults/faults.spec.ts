import { cutTests } from './suite/cuts.js';
import { driverTests } from './suite/driver.js';
import { passingFaultTests } from './suite/passing.js';

describe('cut connections', cutTests);
describe('the driver and its settings', driverTests);
describe('passing faults', passingFaultTests);
