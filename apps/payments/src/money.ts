import { applyDecorators } from '@nestjs/common';
import { ApiProperty } from '@nestjs/swagger';
import { IsInt, Max, Min } from 'class-validator';

export const CURRENCIES = ['USD', 'EUR', 'GBP', 'JPY'];

// The sum of two amounts still fits a Postgres integer.
const MAX_AMOUNT = 99_999_999;

/** A positive amount in the currency's minor unit. */
export function IsAmount(): PropertyDecorator {
  return applyDecorators(
    ApiProperty({
      type: 'integer',
      description: 'In minor units, such as cents',
      minimum: 1,
      maximum: MAX_AMOUNT,
      example: 1999,
    }),
    IsInt(),
    Min(1),
    Max(MAX_AMOUNT),
  );
}
